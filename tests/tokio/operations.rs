//! Single operations, and their failures.

use selvedge::tokio::{Completions, Endpoint};
use selvedge::{
    Access, AccessFault, Atomic, AtomicOp, EndpointType, Error, Failure, Memory, Receive, Rma,
};

use crate::rig::*;

#[test]
fn a_reply_reaches_an_unknown_sender_and_buffers_come_back() {
    everywhere(|fabric| async move {
        let Pair { alice, bob, to_bob, .. } = fabric.pair()?;
        let sent = alice.send(numbered(1, 20).to(to_bob).tag(5).data(6).unreported()).await?;
        assert_eq!(number_in(&sent), 1);

        let mut request = bob.recv(Receive::new(vec![0; 64]).ignore(7).context(9)).await?;
        assert_eq!((request.tag(), request.data(), request.context()), (Some(5), Some(6), 9));
        assert_eq!((request.len(), request.take_buffer().unwrap().len()), (20, 64));

        let reply = bob.send(numbered(2, LONG).to(bob.insert_sender(&request)?));
        let (_, reply) = tokio::try_join!(reply, alice.recv(Receive::pooled(LONG).from(to_bob)))?;
        assert_eq!((number_in(reply.bytes()), reply.len()), (2, LONG));
        Ok(())
    });
}

#[test]
fn failures_give_the_buffer_back() {
    everywhere(|fabric| async move {
        let Pair { alice, bob, to_bob, bobs_domain } = fabric.pair()?;
        let parts = |refused: Failure| (refused.error, refused.buffer.unwrap().len());

        let nameless = alice.send(numbered(0, 11)).await.unwrap_err();
        assert!(matches!(parts(nameless), (Error::Invalid(_), 11)));
        let multi = bob.recv(Receive::multi(vec![0; 12], 1)).await.unwrap_err();
        assert!(matches!(parts(multi), (Error::Unsupported(_), 12)));

        alice.send(numbered(0, 20).to(to_bob)).await?;
        let cut = bob.recv(Receive::new(vec![0; 13])).await.unwrap_err();
        assert_eq!(parts(cut), (Error::truncated(20, 13), 13));

        let region = bobs_domain.register(Memory::new(64)?, Access::READ)?;
        let write = alice.write(Rma::new(vec![0; 14], region.token().at(0)).to(to_bob));
        assert_eq!(parts(write.await.unwrap_err()), (Error::Access(AccessFault::Rights), 14));
        let crooked = Atomic::new(AtomicOp::Read, &[0u64], region.token().at(1)).fetch(vec![0; 15]);
        let crooked = alice.atomic(crooked.to(to_bob)).await.unwrap_err();
        assert!(matches!(parts(crooked), (Error::Invalid(_), 15)));
        Ok(())
    });
}

#[test]
fn misuse_is_an_error() {
    let domain = Fabric(provider_names().remove(0)).domain(EndpointType::Rdm).unwrap();
    assert!(Endpoint::open(&domain).unwrap_err().to_string().contains("inside a tokio runtime"));
    everywhere(|fabric| async move {
        let Pair { bob, bobs_domain: domain, .. } = fabric.pair()?;
        assert!(bob.receiver(Receive::pooled(8), 0).is_err());
        assert!(bob.receiver(Receive::new(vec![0; 8]), 1).is_err());
        assert!(matches!(Endpoint::bind(&domain, bob.address()), Err(Error::AddressInUse(_))));

        let queue = domain.completion_queue(8)?;
        assert!(Endpoint::builder(&domain).options(|o| o.recv_queue(&queue)).open().is_err());
        let _stream = Completions::new(&queue)?;
        assert!(Completions::new(&queue).unwrap_err().to_string().contains("already has a stream"));
        Ok(())
    });
}

#[test]
fn a_loop_of_ready_operations_lets_other_tasks_run() {
    everywhere(|fabric| async move {
        let Pair { alice, .. } = fabric.pair()?;
        let other = tokio::spawn(async {});
        while !other.is_finished() {
            assert!(alice.send(numbered(0, 8)).await.is_err());
        }
        Ok(())
    });
}
