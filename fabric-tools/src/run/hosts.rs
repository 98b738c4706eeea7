//! Host lists and host files, in the forms that Open MPI and MPICH take, and which ranks go where.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, Read};
use std::net::IpAddr;
use std::ops::Range;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};

use crate::host::split_host;

/// The one name of this host.
pub const LOCAL: &str = "localhost";
pub const MOST_RANKS: usize = 1 << 16;
const LONGEST_FILE: u64 = 4 << 20;

#[derive(Debug, PartialEq)]
pub struct Host {
    /// In lower case, after any `user@`.
    name: String,
    slots: usize,
}

/// A host, and the ranks that it runs.
#[derive(Debug, PartialEq)]
pub struct Share {
    pub host: String,
    pub ranks: Range<usize>,
}

/// `given` names a file, or else is a list.
pub fn read(given: &OsStr) -> Result<Vec<Host>> {
    let (path, list) = (Path::new(given), given.to_string_lossy());
    if !list.contains('/') && (list == LOCAL || !path.is_file()) {
        let entries = list
            .split(|letter: char| letter == ',' || letter.is_whitespace())
            .filter(|entry| !entry.is_empty());
        return entries.map(|entry| Host::parse(entry).context("in --hosts")).collect();
    }
    let text = File::open(path).and_then(|file| io::read_to_string(file.take(LONGEST_FILE + 1)));
    let text = text.with_context(|| format!("could not read the host file {list:?}"))?;
    ensure!(text.len() as u64 <= LONGEST_FILE, "the host file {list:?} is longer than 4 MiB");
    parse_file(&text).with_context(|| format!("in the host file {list:?}"))
}

fn parse_file(text: &str) -> Result<Vec<Host>> {
    let mut hosts = Vec::new();
    for (number, line) in
        (1..).zip(text.trim_start_matches('\u{feff}').lines().flat_map(|line| line.split('\r')))
    {
        let entries = line
            .split('#')
            .next()
            .unwrap_or_default()
            .split(',')
            .filter(|entry| !entry.trim().is_empty());
        for entry in entries {
            hosts.push(Host::parse(entry).with_context(|| format!("line {number}"))?);
        }
    }
    Ok(hosts)
}

fn parse_slots(text: &str) -> Result<usize> {
    let slots = text.parse().ok().filter(|slots| *slots <= MOST_RANKS);
    slots.with_context(|| format!("{text:?} is no number of slots from 0 to {MOST_RANKS}"))
}

impl Host {
    /// Reads `name`, `name:4` or `name slots=4`.
    fn parse(entry: &str) -> Result<Self> {
        let entry = Vec::from_iter(entry.split('=').map(str::trim)).join("=");
        let mut words = entry.split_whitespace();
        let first = words.next().unwrap_or_default();
        let (user, place) =
            first.split_once('@').map_or((None, first), |(user, place)| (Some(user), place));
        let (name, slots) = split_host(place);
        let (mut user, mut slots, mut most) = (user, slots.map(parse_slots).transpose()?, None);
        for word in words {
            match word.split_once('=').map(|(key, value)| (key.to_lowercase(), value)) {
                Some((key, value)) if ["slots", "cpu", "count"].contains(&&*key) => {
                    slots = Some(parse_slots(value)?)
                }
                Some((key, value)) if ["max_slots", "max-slots"].contains(&&*key) => {
                    most = Some(parse_slots(value)?)
                }
                Some((key, value)) if ["user", "username"].contains(&&*key) => user = Some(value),
                _ => bail!(
                    "{word:?} is not understood; write a host as NAME, NAME:4 or NAME slots=4"
                ),
            }
        }
        // Such a word goes on a command line, where it must not pass for a flag. A bare number is a count out of place.
        let is_name = |word: &str| {
            word.starts_with(|letter| letter != '-')
                && word
                    .chars()
                    .all(|letter| letter.is_ascii_alphanumeric() || "._-:%".contains(letter))
        };
        ensure!(
            is_name(name) && name.parse::<u64>().is_err() && user.is_none_or(is_name),
            "{first:?} is no name of a host"
        );
        let name = match user {
            Some(user) => format!("{user}@{}", name.to_lowercase()),
            None if is_this_host(name) => LOCAL.to_owned(),
            None => name.to_lowercase(),
        };
        Ok(Self { name, slots: slots.or(most).unwrap_or(1) })
    }
}

fn is_this_host(name: &str) -> bool {
    name.parse().is_ok_and(|ip: IpAddr| ip.is_loopback())
        || rustix::system::uname().nodename().to_bytes().eq_ignore_ascii_case(name.as_bytes())
}

/// Fills the slots in order, and starts again if ranks are left. Each host's ranks are then numbered in a row.
pub fn place(hosts: Vec<Host>, ranks: Option<usize>) -> Result<Vec<Share>> {
    let slots: usize = hosts.iter().map(|host| host.slots).sum();
    ensure!(slots > 0, "--hosts has no host with a slot");
    let ranks = ranks.unwrap_or(slots);
    ensure!(
        ranks <= MOST_RANKS,
        "the hosts have {ranks} slots, and a job at most {MOST_RANKS} ranks; give -n"
    );
    let (mut counts, mut left) = (Vec::<(String, usize)>::new(), ranks % slots);
    for Host { name, slots: own } in hosts {
        let count = ranks / slots * own + own.min(left);
        left = left.saturating_sub(own);
        match counts.iter_mut().filter(|_| count > 0).find(|(known, _)| *known == name) {
            Some((_, earlier)) => *earlier += count,
            None => counts.extend((count > 0).then_some((name, count))),
        }
    }
    let mut next = 0;
    let share = |(host, count): (String, usize)| {
        next += count;
        Share { host, ranks: next - count..next }
    };
    Ok(counts.into_iter().map(share).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn job(text: &str, ranks: Option<usize>) -> Result<Vec<String>> {
        let shares = place(parse_file(text)?, ranks)?;
        Ok(shares.iter().map(|share| format!("{} {:?}", share.host, share.ranks)).collect())
    }

    #[test]
    fn a_file_gives_the_same_job_however_it_was_saved() {
        for text in [
            "east slots=2\nwest\n",
            "\u{feff}# The lab\r\n\r\n  EAST\tSlots = 2 max_slots=8 # fast\r\nWest\r\n\r\n",
            "east:2\rwest:1",
            "east\nwest\nEast\nspare:0",
            "east:2, west,",
        ] {
            assert_eq!(job(text, None).unwrap(), ["east 0..2", "west 2..3"], "{text:?}");
        }
        assert_eq!(
            job("Me@East\nwest user=Me\n[2001:DB8::1]:2\n127.0.0.1", None).unwrap(),
            ["Me@east 0..1", "Me@west 1..2", "2001:db8::1 2..4", "localhost 4..5"]
        );
    }

    #[test]
    fn ranks_fill_the_slots_in_order_and_then_go_round_again() {
        assert_eq!(job("east:2\nwest", Some(1)).unwrap(), ["east 0..1"]);
        assert_eq!(job("east:2\nwest", Some(7)).unwrap(), ["east 0..5", "west 5..7"]);
    }

    #[test]
    fn what_could_be_misread_is_refused_with_its_line() {
        for (text, naming) in [
            ("east\r\n\r\nwest 4", "line 3: \"4\" is not understood"),
            ("east,4", "\"4\" is no name"),
            ("east slots=two", "\"two\" is no number"),
            ("-oProxyCommand=x", "no name of a host"),
            ("east;reboot", "no name of a host"),
            ("# none", "no host"),
            ("east:65536\nwest", "give -n"),
        ] {
            let error = format!("{:#}", job(text, None).unwrap_err());
            assert!(error.contains(naming), "{error}");
        }
    }
}
