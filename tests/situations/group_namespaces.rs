//! The addresses that a group publishes on tcp. Its members are threads, on two hosts that are
//! network namespaces. These need root.

use std::thread;
use std::time::Duration;

use selvedge::*;

use crate::common::WATCHDOG;
use crate::hosts::{self, EAST, WEST, move_to};
use crate::namespaces::run;
use crate::process::Node;

const ANY: &str = "0.0.0.0";
const LOOPBACK: &str = "127.0.0.1";

/// A member's host, the IP address that it binds, and the one at which it calls rank 0.
type Member = [&'static str; 3];

fn on_two_hosts(test: &str, body: impl FnOnce()) {
    hosts::on_two_hosts(&format!("group_namespaces::{test}"), body);
}

fn address(ip: &str, rank: usize) -> Address {
    Address::new("tcp", format!("{ip}:{}", 7000 + rank)).unwrap()
}

/// What each member says of the addresses, after a barrier to which rank 1 comes `late`.
fn form(members: &[Member], late: Duration) -> Vec<Result<Vec<Address>>> {
    let play = |rank, [host, bound, first]: Member| {
        move_to(host);
        let Node { domain, endpoint, queue } = &Node::open("tcp", Some(&address(bound, rank)))?;
        let (first, options) = (address(first, 0), GroupOptions::new().timeout(WATCHDOG / 4));
        let mut group = Group::join(domain, endpoint, rank, members.len(), &first, &options)?;
        queue.next(Some(late * u32::from(rank == 1)))?;
        group.barrier().map(|()| group.addresses().to_vec())
    };
    thread::scope(|scope| {
        let start = |(rank, member): (usize, &Member)| {
            let member = *member;
            scope.spawn(move || play(rank, member))
        };
        let threads: Vec<_> = members.iter().enumerate().map(start).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

fn assert_published<const SIZE: usize>(members: [Member; SIZE], ips: [&str; SIZE]) {
    let expected: Vec<_> = ips.iter().enumerate().map(|(rank, ip)| address(ip, rank)).collect();
    assert_eq!(form(&members, Duration::ZERO), vec![Ok(expected); SIZE]);
}

fn assert_refused(members: &[Member], words: &str) {
    for outcome in form(members, Duration::ZERO) {
        assert!(outcome.as_ref().is_err_and(|e| e.to_string().contains(words)), "{outcome:?}");
    }
}

#[test]
fn wildcards_are_published_as_addresses_that_work() {
    on_two_hosts("wildcards_are_published_as_addresses_that_work", || {
        let (near, far) = ([EAST, ANY, LOOPBACK], [WEST, ANY, EAST]);
        assert_published([near, near, far, far], [EAST, EAST, WEST, WEST]);
        assert_published([[EAST, ANY, ANY]; 4], [LOOPBACK; 4]);
        assert_published([[EAST, ANY, EAST]; 4], [EAST; 4]);
        let (wide, narrow) = ([EAST, ANY, EAST], [EAST, LOOPBACK, EAST]);
        assert_published([wide, wide, narrow, narrow], [LOOPBACK; 4]);
    });
}

#[test]
fn loopback_is_refused_by_name_across_hosts() {
    on_two_hosts("loopback_is_refused_by_name_across_hosts", || {
        let (first, words) = ([EAST, EAST, EAST], "rank 1 listens on tcp://127.0.0.1:7001");
        assert_refused(&[first, [WEST, LOOPBACK, EAST]], words);
        assert_refused(&[first, [EAST, LOOPBACK, EAST], [WEST, WEST, EAST]], words);
    });
}

#[test]
fn a_member_that_calls_from_another_address_is_not_awaited() {
    on_two_hosts("a_member_that_calls_from_another_address_is_not_awaited", || {
        const ASIDE: &str = "198.51.100.2";
        run(&format!("ip -n {WEST} address add {ASIDE}/24 dev cable"));
        let (near, far) = ([EAST, EAST, EAST], [WEST, ANY, EAST]);
        let members = [near, [WEST, ASIDE, EAST], near, far];
        // All is well if rank 1 calls first, so it gives rank 3 the chance.
        let errors = form(&members, Duration::from_millis(200)).into_iter().filter_map(Result::err);
        for error in errors.map(|error| error.to_string()) {
            assert!(error.contains("rank 3 calls from tcp://198.51.100.2:7003"), "{error}");
        }
    });
}
