//! The `serde` and `bytes` features.

use bytes::Bytes;
use selvedge::{Access, Address, Buffer, EndpointOptions, Hints, Message, Receive, Token};

#[test]
fn addresses_and_tokens_keep_their_stored_forms() {
    let stored =
        r#"["tcp://[::1]:7000",[1,2,7,0,0,0,0,0,0,0,0,16,0,0,0,0,0,0,9,0,0,0,0,0,0,0,0,0,0,0,0]]"#;
    let pair: (Address, Token) = serde_json::from_str(stored).unwrap();
    assert_eq!(
        pair,
        (
            "tcp://[::1]:7000".parse().unwrap(),
            Token::new(7, 4096, Access::WRITE).with_first_offset(9)
        )
    );
    assert_eq!(serde_json::to_string(&pair).unwrap(), stored);
}

#[test]
fn bad_stored_forms_are_explained() {
    let address = serde_json::from_str::<Address>(r#""localhost""#).unwrap_err();
    assert!(address.to_string().contains("provider://location"), "{address}");
    let token = serde_json::from_str::<Token>("[9]").unwrap_err();
    assert!(token.to_string().contains("format 9"), "{token}");
}

#[test]
fn bytes_are_sent_and_received_without_a_copy() {
    let domain = selvedge::open(&Hints::new().provider("shm")).unwrap();
    let (sends, receives) =
        (domain.completion_queue(8).unwrap(), domain.completion_queue(8).unwrap());
    let endpoint = domain.endpoint(EndpointOptions::new(&sends).recv_queue(&receives)).unwrap();
    let own = endpoint.peers().insert(endpoint.address()).unwrap();
    let payload = Bytes::from_iter((0..100_000).map(|index| index as u8)).slice(3..);

    endpoint.send(Message::new(payload.clone()).to(own)).unwrap();
    endpoint.recv(Receive::pooled(1 << 20)).unwrap();
    let received = receives.next(None).unwrap().unwrap().take_buffer().unwrap();
    let (place, received) = (received.as_ptr(), Bytes::from(received));
    assert_eq!((received.as_ptr(), &received), (place, &payload));
    let sent = sends.next(None).unwrap().unwrap().take_buffer().unwrap();
    assert_eq!(sent.as_ptr(), payload.as_ptr());

    assert!(endpoint.recv(Receive::new(sent)).is_err(), "shared bytes were opened to a receive");
    let mut changed = Buffer::from(payload.clone());
    changed[0] = 0;
    assert_eq!(payload[0], 3);
}
