//! Holds the declarations to the installed headers.

use std::fmt::Write;
use std::process::Command;

use super::abi;

#[test]
fn the_declarations_match_the_headers() {
    let mut facts = abi::layouts();
    facts.extend(abi::CONSTANTS.iter().map(|(name, value)| ((*name).to_owned(), *value)));
    facts.push((
        "offsetof(struct ibv_send_wr, wr.ud.ah)".into(),
        std::mem::offset_of!(abi::SendRequest, remote_addr),
    ));
    facts.push((
        "offsetof(struct ibv_send_wr, wr.ud.remote_qpn)".into(),
        std::mem::offset_of!(abi::SendRequest, rkey),
    ));
    facts.push((format!("sizeof(struct ibv_port_attr) <= {}", size_of::<abi::PortAttr>()), 1));
    let mut source =
        "#include <stddef.h>\n#include <rdma/rdma_cma.h>\n#include <infiniband/ib.h>\n".to_owned();
    for (expression, value) in &facts {
        writeln!(
            source,
            "_Static_assert(({expression}) == {value}, \"{expression} is not {value}\");"
        )
        .unwrap();
    }
    let file = tempfile::Builder::new().suffix(".c").tempfile().unwrap();
    std::fs::write(&file, source).unwrap();
    let output = Command::new("cc").arg("-fsyntax-only").arg(file.path()).output().unwrap();
    assert!(
        facts.len() > 200 && output.status.success(),
        "{}",
        String::from_utf8_lossy(&output.stderr)
    );
}
