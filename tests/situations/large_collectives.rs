//! Collectives on more bytes than the buffer pool holds.

use std::thread;
use std::time::Duration;

use selvedge::*;

const POOL: usize = 8 << 20;

#[test]
fn a_collective_may_be_larger_than_the_pool() {
    let members = [(); 2].map(|()| {
        let found = discover(&Hints::new().provider("shm"));
        let domain = found.best().unwrap().open_with(&DomainOptions::new().pool_cap(POOL)).unwrap();
        let endpoint = domain.endpoint(EndpointOptions::new(&domain.completion_queue(1).unwrap()));
        (domain, endpoint.unwrap())
    });
    let addresses = members.each_ref().map(|(_, endpoint)| endpoint.address().clone());
    let options = GroupOptions::new().timeout(Duration::from_secs(120));
    thread::scope(|scope| {
        for (domain, endpoint) in &members {
            scope.spawn(|| {
                let mut group =
                    Group::from_addresses(domain, endpoint, &addresses, &options).unwrap();
                let own = group.rank() as u8 + 1;
                // With the first, what each sends and receives fits the pool only apart.
                for len in [POOL * 5 / 4, POOL * 3] {
                    let mut values = vec![own; len];
                    group.allreduce(AtomicOp::Sum, &mut values).unwrap();
                    assert!(values == vec![3; len]);
                    let parts = group.alltoall(&[vec![own; len], vec![own; len]]).unwrap();
                    assert!(parts == [vec![1; len], vec![2; len]]);
                    assert!(group.allgather(&vec![own; len]).unwrap() == parts);
                }
            });
        }
    });
}
