//! What a peer on shm maps of a region.

use std::fs;

use selvedge::{Access, AtomicOp, Memory, Rma};

use crate::process::{Node, alone};

/// The rights of this process's mappings of registrable memory that are `len` bytes long.
fn mappings(len: usize) -> Vec<String> {
    let maps = fs::read_to_string("/proc/self/maps").unwrap();
    let rights = |line: &str| {
        let mut fields = line.split([' ', '-']).map(|field| usize::from_str_radix(field, 16));
        let is_that_long = fields.next()?.ok()? + len == fields.next()?.ok()?;
        line.split(' ')
            .nth(1)
            .filter(|_| is_that_long && line.contains("selvedge-memory"))
            .map(str::to_owned)
    };
    let mut all: Vec<_> = maps.lines().filter_map(rights).collect();
    all.sort();
    all
}

#[test]
fn a_region_is_mapped_with_its_rights_and_unmapped_in_the_end() {
    alone("mapping::a_region_is_mapped_with_its_rights_and_unmapped_in_the_end", || {
        const LEN: usize = 3 << 16;
        let (owner, reader) = (Node::new(), Node::new());
        let peer = reader.know(&owner);
        let _makes_the_table =
            owner.domain.register(Memory::new(1).unwrap(), Access::READ).unwrap();
        let read_a_new_region = || {
            // Neighbours in the file could show as one mapping.
            drop(Memory::new(1).unwrap());
            let region = owner.domain.register(Memory::new(LEN).unwrap(), Access::READ).unwrap();
            // The first of all makes the link.
            for _ in 0..2 {
                reader.endpoint.read(Rma::new(vec![0; 8], region.token().at(0)).to(peer)).unwrap();
                reader.next().into_result().unwrap();
            }
            region
        };
        let region = read_a_new_region();
        assert_eq!(mappings(LEN), ["r--s", "rw-s"]);
        let word = region.token().at(0);
        let tried = [AtomicOp::Read, AtomicOp::Sum]
            .map(|op| reader.endpoint.try_atomic(peer, word, op, 1u64));
        assert_eq!(tried, [Some(0), None]);
        drop(region);
        assert_eq!(reader.endpoint.try_atomic(peer, word, AtomicOp::Read, 0u64), None);
        (0..1000).for_each(|_| drop(read_a_new_region()));
        assert!(mappings(LEN).len() < 16, "closed regions stay mapped");
    });
}
