//! `--local`: this process is the server, and starts its own client.

use std::io::{self, Read};
use std::net::TcpListener;
use std::process::{Child, Command, Stdio};
use std::time::Duration;
use std::{env, thread};

use anyhow::{Context, Result, anyhow, ensure};

use super::Args;
use super::control::{Control, Role, is_readable};

pub fn host(args: &Args) -> &'static str {
    if args.ipv6 { "::1" } else { "127.0.0.1" }
}

pub fn with_client(
    args: &Args,
    port: u16,
    serve: impl FnOnce(Control) -> Result<()>,
) -> Result<()> {
    let listener = TcpListener::bind((host(args), port))
        .context("could not listen on the loopback interface")?;
    let (mut complaints, stderr) = io::pipe()?;
    let mut client = Command::new(env::current_exe()?)
        .args(env::args_os().skip(1))
        .arg(format!("--local-client={}", listener.local_addr()?.port()))
        .stdout(Stdio::null())
        .stderr(stderr)
        .spawn()
        .context("could not start the client")?;
    let listening = thread::spawn(move || {
        let mut text = String::new();
        complaints.read_to_string(&mut text).map(|_| text)
    });
    let served = accept(&listener, &mut client).and_then(serve);
    let status = client.wait()?;
    let complaints =
        listening.join().map_err(|_| anyhow!("could not read the client's errors"))??;
    // When one side fails the other only sees it go, so the one line should come from the first.
    let saw_it_go = |text: &str| text.contains(" gone");
    let complaint = complaints.lines().last().and_then(|line| line.strip_prefix("selvedge: "));
    match (served, complaint) {
        (Err(error), Some(complaint)) if saw_it_go(&error.to_string()) && !saw_it_go(complaint) => {
            Err(anyhow!("the client failed: {complaint}"))
        }
        (served, _) => served.and_then(|()| {
            ensure!(status.success(), "the client failed: {status}");
            Ok(())
        }),
    }
}

fn accept(listener: &TcpListener, client: &mut Child) -> Result<Control> {
    while !is_readable(listener, Duration::from_millis(100))? {
        ensure!(client.try_wait()?.is_none(), "the client has gone");
    }
    Control::new(Role::Server, listener.accept()?.0)
}
