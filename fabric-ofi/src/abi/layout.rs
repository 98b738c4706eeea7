//! Holds the declarations to the installed headers. `CPATH` chooses another release's.

use std::fmt::Write;
use std::mem::offset_of;
use std::process::Command;

use bitflags::Flags as _;

use super::*;
use crate::calls::{HEADERS, TABLES};

pub struct Struct {
    pub name: &'static str,
    pub size: usize,
    /// Each field's name, offset and size.
    pub fields: &'static [(&'static str, usize, usize)],
}

/// Structs that later releases have made longer.
const GROWN: [&str; 3] = ["fi_domain_attr", "fi_cq_err_entry", "fi_mr_attr"];
/// The starts of the names of constants that 1.17 lacks.
const NEWER: [&str; 4] = ["DIFF", "OPT_MAX_", "OPT_INJECT_", "SOCKADDR_IP"];
/// Likewise, members of tables.
const NEWER_FUNCTIONS: [&str; 3] = ["insert_auth_key", "lookup_auth_key", "set_user_id"];

const PRELUDE: &str = "
#include <rdma/fi_atomic.h>
#include <rdma/fi_cm.h>
#include <rdma/fi_collective.h>
#include <rdma/fi_tagged.h>
#include <rdma/providers/fi_prov.h>
#define OLD (FI_MAJOR_VERSION < 2)
";

/// C expressions that must be true, each with whether 1.17 can be asked.
fn facts() -> Vec<(String, bool)> {
    let mut facts = Vec::new();
    let mut equal = |expression: String, value: u64, is_old: bool| {
        facts.push((format!("({expression}) == {value}ULL"), is_old));
    };
    for (name, value) in ENUMS {
        let is_old = !NEWER.iter().any(|start| name.starts_with(start));
        equal(format!("FI_{name}"), *value as u64, is_old);
    }
    let flags = Flags::FLAGS.iter().map(|flag| ("", flag.name(), flag.value().bits()));
    let orders = Order::FLAGS.iter().map(|flag| ("ORDER_", flag.name(), flag.value().bits()));
    let modes = MrMode::FLAGS.iter().map(|flag| ("MR_", flag.name(), flag.value().bits().into()));
    for (prefix, name, bits) in flags.chain(orders).chain(modes).filter(|flag| !flag.1.is_empty()) {
        equal(format!("FI_{prefix}{name}"), bits, true);
    }
    equal("FI_ADDR_UNSPEC & FI_ADDR_NOTAVAIL".into(), PeerIndex::NONE.0, true);

    let offset = |name: &str, field: &str| format!("offsetof(struct {name}, {field})");
    for Struct { name, size, fields } in STRUCTS {
        let whole = format!("sizeof(struct {name})");
        let whole = if GROWN.contains(name) { format!("OLD ? {whole} : {size}") } else { whole };
        equal(whole, *size as u64, true);
        for (field, at, size) in *fields {
            let field = field.trim_start_matches("r#");
            equal(offset(name, field), *at as u64, true);
            equal(format!("sizeof(((struct {name} *)0)->{field})"), *size as u64, true);
        }
    }
    for (lists, first) in [(TABLES, size_of::<usize>()), (HEADERS, size_of::<Fid>())] {
        for (name, members) in lists {
            for (index, member) in members.iter().enumerate() {
                equal(
                    offset(name, member),
                    (first + index * size_of::<usize>()) as u64,
                    !NEWER_FUNCTIONS.contains(member),
                );
            }
        }
    }
    for (format, name) in [
        (CqFormat::CQ_FORMAT_CONTEXT, "fi_cq_entry"),
        (CqFormat::CQ_FORMAT_MSG, "fi_cq_msg_entry"),
        (CqFormat::CQ_FORMAT_DATA, "fi_cq_data_entry"),
    ] {
        equal(format!("sizeof(struct {name})"), format.entry_size().unwrap() as u64, true);
    }
    for (expression, value) in [
        ("sizeof(struct fi_domain_attr)".into(), size_of::<LongDomainAttr>()),
        (offset("fi_domain_attr", "max_cntr_value"), offset_of!(LongDomainAttr, max_cntr_value)),
        ("sizeof(struct fi_cq_err_entry)".into(), size_of::<LongCqError>()),
        (offset("fi_cq_err_entry", "src_addr"), offset_of!(LongCqError, src_addr)),
    ] {
        equal(expression, value as u64, false);
    }
    facts
}

#[test]
fn the_declarations_match_the_headers() {
    let (facts, mut source) = (facts(), PRELUDE.to_owned());
    for (fact, is_old) in &facts {
        let guard = if *is_old { "1" } else { "!OLD" };
        writeln!(source, "#if {guard}\n_Static_assert({fact}, \"{fact}\");\n#endif").unwrap();
    }
    let file = tempfile::Builder::new().suffix(".c").tempfile().unwrap();
    std::fs::write(&file, source).unwrap();
    let output =
        Command::new("cc").args(["-w", "-fsyntax-only"]).arg(file.path()).output().unwrap();
    assert!(
        facts.len() > 600 && output.status.success(),
        "{}",
        String::from_utf8_lossy(&output.stderr)
    );
}
