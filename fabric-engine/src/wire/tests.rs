use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;

#[test]
fn the_short_cut_writes_the_same_eager_header() {
    let (grant, words) =
        (Grant { credit: u32::MAX, congested: false }, [None, Some(0), Some(u64::MAX)]);
    for label in words.into_iter().flat_map(|tag| words.map(|data| Label { tag, data })) {
        let header = Frame::Eager { label, ack: None }.encode(grant, Span::EMPTY, |out| out.header);
        assert_eq!(Frame::plain_eager(label, grant.credit), header);
        assert_eq!(Frame::decode_plain_eager(header), Some((label, grant)));
    }
}

#[test]
fn every_frame_decodes_to_itself_and_a_short_one_to_nothing() {
    let (label, reach) = (Label { tag: Some(1), data: None }, Reach { key: 2, offset: 3, len: 4 });
    let frames = [
        Frame::Hello {
            version: 5,
            endpoint_type: EndpointType::Dgram,
            lane: 6,
            address_len: 7,
            identity: Identity(8),
        },
        Frame::TurnAway,
        Frame::Accept,
        Frame::Reject,
        Frame::Credit,
        Frame::Eager { label, ack: None },
        Frame::Eager { label: Label { tag: None, data: Some(0) }, ack: Some(8) },
        Frame::Announce { label, op: 9, len: 5 << 30, offer: Some(Offer([1, 2, 3])) },
        Frame::Fetch { op: 1, transfer: 2, len: 3, caching: Caching::Bypass },
        Frame::Chunk { transfer: 1, at: 2 },
        Frame::Reply { op: 1, at: 2 },
        Frame::Done { op: 1, fault: Some(AccessFault::Rights) },
        Frame::Write { op: 1, reach, at: 5, data: Some(6) },
        Frame::Read { op: 1, reach },
        Frame::Atomic {
            op: 1,
            reach,
            action: AtomicOp::Prod,
            element: ElementType::F64,
            fetches: true,
        },
    ];
    let grant = Grant { credit: u32::MAX, congested: true };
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
    fn whatever_decodes_survives_encoding_and_the_short_cut_agrees(
        (kind, flags, upper) in (0..16u64, 0..0x90u64, any::<u64>()),
        [first, second, rest @ ..] in prop::array::uniform8(word()),
        len in 0..=48usize,
    ) {
        let header = FrameHeader([kind | flags << 8 | upper << 16, first, second]);
        let payload = &rest.as_bytes()[..len];
        let decoded = Frame::decode(header, payload.into()).map(|(frame, grant, body)| (frame, grant, body.to_vec()));
        if let Some((label, grant)) = Frame::decode_plain_eager(header) {
            prop_assert_eq!(&decoded, &Some((Frame::Eager { label, ack: None }, grant, payload.to_vec())));
        }
        if let Some((frame, grant, body)) = decoded {
            let (header, prefix) = frame.encode(grant, Span::EMPTY, |out| (out.header, out.prefix.to_vec()));
            prop_assert_eq!(&payload[prefix.len()..], body);
            let again = Frame::decode(header, (&prefix).into()).map(|(frame, grant, _)| (frame, grant));
            prop_assert_eq!(again, Some((frame, grant)));
        }
    }
}
