//! A server with no clean-up code, and clients that come and go.

use std::env;

use selvedge::*;

use crate::process::{Node, Trial, await_success, count, on_each_provider, part, start, status};

on_each_provider!(clients_leave_no_trace);

/// `CHURN_CLIENTS` sets how many come.
fn clients_leave_no_trace(trial: Trial) {
    let clients: usize = env::var("CHURN_CLIENTS").map_or(3000, |count| count.parse().unwrap());
    match part().as_deref() {
        None => await_success(start(&[], trial.name(), "server")),
        Some("server") => {
            // Or the kernel may round what is resident up to huge pages, at any moment.
            rustix::thread::disable_transparent_huge_pages(true).unwrap();
            let node = trial.node();
            let child = start(&[], trial.name(), node.endpoint.address().as_str());
            let serve = |clients| {
                for _ in 0..clients {
                    node.endpoint.recv(Receive::pooled(8)).unwrap();
                    let client = node.endpoint.insert_sender(&node.next()).unwrap().unwrap();
                    assert!(client.index() < 100, "departed clients keep their places");
                    node.endpoint
                        .inject(Message::borrowed(b"bye").to(client).unreported())
                        .unwrap();
                    // Only so that the figures are taken at the same point of each visit.
                    node.endpoint.recv(Receive::pooled(0).tag(1).from(client)).unwrap();
                    assert!(node.next().error().is_some());
                }
                (count("/proc/self/fd"), status("VmRSS:"))
            };
            let (early, late) = (serve(100), serve(clients - 100));
            // The next client may have connected already.
            assert!(late.0 <= early.0 + 3 && late.1 <= early.1 + 512, "from {early:?} to {late:?}");
            await_success(child);
        }
        Some(server) => {
            let Node { domain, queue, .. } = &trial.node();
            for _ in 0..clients {
                let client = domain.endpoint(EndpointOptions::new(queue)).unwrap();
                let server = client.peers().insert(&server.parse().unwrap()).unwrap();
                client.inject(Message::borrowed(b"hello").to(server)).unwrap();
                client.recv(Receive::pooled(8).from(server)).unwrap();
                assert_eq!(queue.next(None).unwrap().unwrap().bytes(), b"bye");
            }
        }
    }
}
