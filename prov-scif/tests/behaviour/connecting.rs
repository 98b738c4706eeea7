use std::thread;
use std::time::Duration;

use libc::{ECONNREFUSED, EINTR, EINVAL, ENODEV};
use rustix::event::PollFlags;
use selvedge_scif::*;

use crate::rig::*;

const IN: PollFlags = PollFlags::IN;
const OUT: PollFlags = PollFlags::OUT;

/// MPSS 3 shows an error to a poll for an event that can't come.
fn for_the_impossible(rig: &Rig) -> PollFlags {
    if rig.driver() == Some(Driver::Mpss3) { PollFlags::ERR } else { PollFlags::empty() }
}

#[test]
fn a_connect_blocks_until_it_is_accepted() {
    let rig = Rig::new();
    let listener = rig.listener(1);
    assert!(!listener.poll(NOW).unwrap() && listener.try_accept().unwrap().is_none());
    let dial = rig.dial(&listener);
    assert!(listener.poll(None).unwrap());
    assert_stays_blocked(|| dial.is_finished());
    let accepted = listener.try_accept().unwrap().unwrap();
    let connector = dial.join().unwrap().unwrap();
    assert_eq!((accepted.peer(), connector.peer()), (connector.address(), listener.address()));
    assert!(!listener.poll(NOW).unwrap());
}

#[test]
fn the_backlog_is_exact_and_the_oldest_request_comes_first() {
    let rig = Rig::new();
    let (listener, (results, dialed)) = (rig.listener(2), std::sync::mpsc::channel());
    thread::scope(|scope| {
        for port in [3000, 3001, 3002] {
            let (bound, results, to) =
                (rig.bind(Port(port)).unwrap(), results.clone(), listener.address());
            scope.spawn(move || results.send(bound.connect(to)).unwrap());
            listener.poll(None).unwrap();
        }
        fails(dialed.recv().unwrap(), ECONNREFUSED);
        let accepted = [0; 2].map(|_| listener.accept().unwrap());
        assert_eq!(accepted[0].peer(), rig.at(3000));
        assert!(dialed.iter().take(2).all(|connected| connected.is_ok()));
    });
    fails(rig.bind(Port::ANY).unwrap().listen(0), EINVAL);
}

#[test]
fn a_connect_to_nobody_fails_at_once() {
    let rig = Rig::new();
    let not_listening = rig.bind(Port(3000)).unwrap();
    assert!(fails(rig.connect(rig.at(3001)), ECONNREFUSED).contains("nothing listens"));
    fails(rig.connect(not_listening.address()), ECONNREFUSED);
    fails(rig.connect(rig.at(0)), if rig.is_mpss4() { EINVAL } else { ECONNREFUSED });
    let far_away = PortAddress { node: NodeId(999), port: Port(3000) };
    assert!(fails(rig.connect(far_away), ENODEV).contains("not online"));
}

#[test]
fn a_connect_that_is_never_accepted_times_out() {
    let rig = Rig::with(|software| software.connect_timeout(Duration::from_millis(100)));
    let listener = rig.listener(1);
    fails(rig.connect(listener.address()), if rig.is_mpss4() { ECONNREFUSED } else { ENODEV });
    assert_eq!(listener.poll(NOW).unwrap(), rig.driver() != Some(Driver::Mpss3));
    if !rig.is_mpss4() {
        assert!(listener.try_accept().unwrap().is_none());
    }
}

#[test]
fn a_poll_ends_when_its_started_connect_times_out() {
    let rig = Rig::with(|software| software.connect_timeout(Duration::from_millis(100)));
    let listener = rig.listener(1);
    let connecting = rig.bind(Port::ANY).unwrap().start_connect(listener.address()).unwrap();
    assert!(connecting.poll(None).unwrap());
    fails(connecting.finish(), if rig.is_mpss4() { ECONNREFUSED } else { ENODEV });
}

#[test]
fn closing_the_listener_refuses_those_who_wait() {
    let rig = Rig::new();
    let listener = rig.listener(1);
    let dial = rig.dial(&listener);
    listener.poll(None).unwrap();
    drop(listener);
    fails(dial.join().unwrap(), ECONNREFUSED);
}

#[test]
fn a_signal_interrupts_connect_and_accept() {
    let rig = Rig::new();
    let listener = rig.listener(2);
    let dial = rig.dial(&listener);
    listener.poll(None).unwrap();
    fails(interrupt(dial), if rig.is_mpss4() { ECONNREFUSED } else { EINTR });
    // Only MPSS 3 withdraws the request, and MPSS 4 would hang in accepting it.
    assert_eq!(listener.poll(NOW).unwrap(), rig.driver() != Some(Driver::Mpss3));
    if !rig.is_mpss4() {
        let (bound, to) = (rig.bind(Port(3000)).unwrap(), listener.address());
        let behind = blocked(move || bound.connect(to));
        listener.poll(None).unwrap();
        assert_eq!(listener.try_accept().unwrap().unwrap().peer(), rig.at(3000));
        behind.join().unwrap().unwrap();
    }
    let listener = rig.listener(1);
    fails(interrupt(thread::spawn(move || listener.accept())), EINTR);
}

#[test]
fn a_started_connect_is_finished_later() {
    let rig = Rig::new();
    let (listener, start) =
        (rig.listener(1), |to| rig.bind(Port::ANY).unwrap().start_connect(to).unwrap());
    let connecting = start(listener.address());
    assert!(!connecting.poll(Some(BRIEFLY)).unwrap());
    let accepted = listener.accept().unwrap();
    accepted.send_all(b"early").unwrap();
    assert!(connecting.poll(None).unwrap());
    assert_eq!(take(&connecting.finish().unwrap(), 5), b"early");

    let refused = start(rig.at(3000));
    assert!(refused.poll(None).unwrap());
    fails(refused.finish(), ECONNREFUSED);
}

#[test]
fn a_driver_serves_started_connects_one_at_a_time() {
    let rig = Rig::new();
    let listeners = [0; 2].map(|_| rig.listener(1));
    let start = |to: &Listener| rig.bind(Port::ANY).unwrap().start_connect(to.address()).unwrap();
    let started = listeners.each_ref().map(start);
    assert_eq!(listeners[1].poll(Some(BRIEFLY)).unwrap(), rig.is_software());
    let _accepted = listeners.each_ref().map(|listener| listener.accept().unwrap());
    assert!(started.into_iter().all(|connecting| connecting.finish().is_ok()));
}

#[test]
fn a_driver_blocks_the_drop_of_an_unanswered_connect() {
    let rig = Rig::new();
    let listener = rig.listener(1);
    let connecting = rig.bind(Port::ANY).unwrap().start_connect(listener.address()).unwrap();
    listener.poll(None).unwrap();
    let dropping = thread::spawn(|| drop(connecting));
    if !rig.is_software() {
        assert_stays_blocked(|| dropping.is_finished());
        drop(listener);
    }
    dropping.join().unwrap();
}

#[test]
fn a_listeners_fd_shows_a_request_as_input_and_is_never_writable() {
    let rig = Rig::new();
    let listener = rig.listener(1);
    assert_eq!(shown(&listener, IN | OUT), PollFlags::empty());
    let dial = rig.dial(&listener);
    listener.poll(None).unwrap();
    assert_eq!(
        [IN | OUT, OUT].map(|wanted| shown(&listener, wanted)),
        [IN, for_the_impossible(&rig)]
    );
    let _ends = (listener.accept().unwrap(), dial.join().unwrap().unwrap());
    assert_eq!(shown(&listener, IN | OUT), PollFlags::empty());
}

#[test]
fn a_driver_hides_input_until_a_started_connect_is_finished() {
    let rig = Rig::new();
    let listener = rig.listener(1);
    let connecting = rig.bind(Port::ANY).unwrap().start_connect(listener.address()).unwrap();
    listener.poll(None).unwrap();
    let while_pending = shown(&connecting, IN);
    let accepted = listener.accept().unwrap();
    assert_eq!(while_pending, for_the_impossible(&rig));
    accepted.send_all(b"x").unwrap();
    connecting.poll(None).unwrap();
    assert_eq!(shown(&connecting, IN | OUT), if rig.is_software() { IN | OUT } else { OUT });
    assert_eq!(shown(&connecting, IN), if rig.is_mpss4() { PollFlags::empty() } else { IN });
    assert_eq!(shown(connecting.finish().unwrap(), IN | OUT), IN | OUT);
}
