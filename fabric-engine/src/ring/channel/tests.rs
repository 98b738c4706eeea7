use super::*;

fn pair() -> (Channel, Channel) {
    let (pages, fd) = Mapping::share("test", Channel::SIZE, true).unwrap();
    let other = Channel::new(Mapping::attach(fd, true).unwrap(), Side::Acceptor).unwrap();
    (Channel::new(pages, Side::Connector).unwrap(), other)
}

fn push(channel: &mut Channel, number: u64, body: &[u8]) -> bool {
    let caching = [Caching::Usual, Caching::Bypass][number as usize % 2];
    channel.push(Outgoing {
        header: FrameHeader([number; 3]),
        prefix: &[],
        body: body.into(),
        caching,
    })
}

fn drain(channel: &mut Channel) -> Vec<(u64, Vec<u8>)> {
    let mut frames = Vec::new();
    for _ in 0..Channel::PORTIONS {
        frames.extend(channel.frames().map(|(header, payload)| (header.0[2], payload.to_vec())));
        channel.give_back();
    }
    assert!(!channel.is_corrupt);
    frames
}

#[test]
fn frames_of_any_size_cross_in_order_and_a_full_ring_recovers() {
    let (mut writer, mut reader) = pair();
    let mut sent = Vec::new();
    for number in 0..2000 {
        let most = if number % 3 == 0 || number > 1800 {
            Channel::MAX_WIDE_PAYLOAD
        } else {
            Channel::MAX_PAYLOAD
        };
        let len = if number < 200 { number / 2 } else { number * 7919 % (most as u64 + 1) };
        let body: Vec<_> = (0..len).map(|index| (index % 251 + number) as u8).collect();
        if !push(&mut writer, number, &body) {
            assert!(!writer.has_space());
            assert!(drain(&mut reader) == std::mem::take(&mut sent));
            assert!(writer.has_space() && push(&mut writer, number, &body));
        }
        sent.push((number, body));
    }
}

#[test]
fn old_payload_is_never_taken_for_a_mark() {
    let (mut writer, mut reader) = pair();
    let mut forged = [0; LINE];
    forged[LINE - LEAD..][..8].copy_from_slice(&mark((RING + LINE) as u64, 0).to_ne_bytes());
    assert!(push(&mut writer, 0, &forged));
    assert_eq!(drain(&mut reader).len(), 1);
    for number in 0..(RING / LINE) as u64 {
        assert!(push(&mut writer, number, &[]));
        assert_eq!(drain(&mut reader), [(number, vec![])]);
    }
}

#[test]
fn an_impossible_length_is_corruption() {
    let (writer, mut reader) = pair();
    writer.mark_at(writer.ours, 0).store(mark(0, Channel::MAX_WIDE_PAYLOAD as u32 + 1), Release);
    assert!(reader.frames().next().is_none() && reader.is_corrupt);
}
