use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;

#[test]
fn only_an_eager_frame_with_nothing_more_is_bare() {
    let words = [None, Some(0), Some(u64::MAX)];
    for label in words.into_iter().flat_map(|tag| words.map(|data| Label::new(tag, data))) {
        let bare = |ack, credit, congested| {
            let grant = Grant { credit, congested, received: 0 };
            Frame::Eager { label, ack }.encode(grant, Span::EMPTY, |out| out.header.bare_label())
        };
        assert_eq!(bare(None, 0, false), Some(label));
        assert_eq!([bare(Some(0), 0, false), bare(None, 1, false), bare(None, 0, true)], [None; 3]);
    }
}

#[test]
fn every_frame_decodes_to_itself_and_a_short_one_to_nothing() {
    let (label, range) = (Label::new(Some(1), None), RemoteRange { key: 2, offset: 3, len: 4 });
    let frames = [
        Frame::Hello {
            version: 5,
            endpoint_type: EndpointType::Dgram,
            lane: 6,
            address_len: 7,
            incarnation: Incarnation(8),
            wanted: Incarnation(9),
            session: SessionId(10),
            awaits_answer: true,
        },
        Frame::TurnAway { kind: CauseKind::Restarted },
        Frame::Resume {
            session: SessionId(1),
            from: Role::Acceptor,
            received: Received { frames: 2, missing: 3 },
        },
        Frame::Resumed { received: Received { frames: 2, missing: 3 } },
        Frame::AckRequest,
        Frame::Abort,
        Frame::Disconnect,
        Frame::DisconnectReply { is_agreed: true },
        Frame::Decline { op: 1, kind: CauseKind::Removed },
        Frame::Accept { is_full: true },
        Frame::Reject,
        Frame::Credit,
        Frame::Eager { label, ack: None },
        Frame::Eager { label: Label::new(None, Some(0)), ack: Some(8) },
        Frame::Rts { label, op: 9, len: 5 << 30, offer: Some(Offer([1, 2, 3])) },
        Frame::Cts { op: 1, recv: 2, len: 3, caching: Caching::Bypass },
        Frame::Chunk { recv: 1, at: 2 },
        Frame::Reply { op: 1, at: 2 },
        Frame::Ack { op: 1, fault: Some(AccessFault::Rights) },
        Frame::Write { op: 1, range, at: 5, data: Some(6) },
        Frame::Read { op: 1, range },
        Frame::Atomic {
            op: 1,
            range,
            action: AtomicOp::Prod,
            element: ElementType::F64,
            fetches: true,
        },
    ];
    let grant = Grant { credit: u32::MAX, congested: true, received: 0xfffe };
    for frame in frames {
        let (header, prefix) =
            frame.encode(grant, Span::EMPTY, |out| (out.header, out.prefix.to_vec()));
        let payload = [&prefix[..], b"body"].concat();
        let (decoded, granted, body) = Frame::decode(header, Span::from(&payload)).unwrap();
        assert_eq!((decoded, granted, body.to_vec()), (frame, grant, b"body".to_vec()));
        if let Some((_, short)) = prefix.split_last() {
            assert!(Frame::decode(header, short.into()).is_none());
        }
    }
}

fn word() -> impl Strategy<Value = u64> {
    prop_oneof![0..4u64, 0..0x1500u64, (0..4u64).prop_map(|high| high << 32), any::<u64>()]
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 5000, rng_seed: RngSeed::Fixed(4), failure_persistence: None, ..Default::default() })]

    #[test]
    fn whatever_decodes_survives_encoding_and_a_bare_header_agrees(
        (kind, flags, upper) in (0..23u64, 0..0x90u64, prop_oneof![Just(0), any::<u64>()]),
        [first, second, rest @ ..] in prop::array::uniform8(word()),
        len in 0..=48usize,
    ) {
        let header = FrameHeader([kind | flags << 8 | upper << 16, first, second]);
        let payload = &rest.as_bytes()[..len];
        let decoded = Frame::decode(header, payload.into()).map(|(frame, grant, body)| (frame, grant, body.to_vec()));
        if let Some(label) = header.bare_label() {
            prop_assert_eq!(&decoded, &Some((Frame::Eager { label, ack: None }, Grant::default(), payload.to_vec())));
        }
        if let Some((frame, grant, body)) = decoded {
            let (header, prefix) = frame.encode(grant, Span::EMPTY, |out| (out.header, out.prefix.to_vec()));
            prop_assert_eq!(&payload[prefix.len()..], body);
            let again = Frame::decode(header, (&prefix).into()).map(|(frame, grant, _)| (frame, grant));
            prop_assert_eq!(again, Some((frame, grant)));
        }
    }
}
