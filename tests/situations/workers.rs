//! Several workers in one domain.

use selvedge::{Message, Receive};

use crate::process::{Trial, on_each_provider};
use crate::sharing::{beside, share_peers_and_buffers, share_regions};

on_each_provider!(workers_share_peers_and_buffers: shm "shm", scif "scif", tcp "tcp", auto "auto");
on_each_provider!(workers_share_regions: shm "shm", scif "scif", tcp "tcp", auto "auto");
on_each_provider!(strangers_of_two_workers_get_different_ids);

fn workers_share_peers_and_buffers(trial: Trial) {
    share_peers_and_buffers(&trial.node(), [&trial.node().driven(), &trial.node().driven()]);
}

fn workers_share_regions(trial: Trial) {
    share_regions(trial.node(), &trial.node());
}

fn strangers_of_two_workers_get_different_ids(trial: Trial) {
    let first = trial.node();
    let (second, clients) = (beside(&first), [0; 2].map(|_| trial.node().driven()));
    let ids = [(&first, &clients[0]), (&second, &clients[1])].map(|(worker, client)| {
        client.endpoint.inject(Message::borrowed(b"ask").to(client.know(worker))).unwrap();
        [worker, client].iter().for_each(|node| node.endpoint.recv(Receive::pooled(8)).unwrap());
        let id = worker.endpoint.insert_sender(&worker.next()).unwrap();
        worker.endpoint.send(Message::new(b"answer").to(id)).unwrap();
        worker.next().into_result().unwrap();
        assert_eq!(client.next().bytes(), b"answer");
        id
    });
    assert_eq!(ids.map(|id| id.unwrap().index()), [0, 1]);
    drop(second);
    assert_eq!(
        first.know(&trial.node()).index(),
        1,
        "a worker that has ended kept its stranger's index"
    );
}
