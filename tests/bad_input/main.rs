//! Damaged and forged input, given to live endpoints and to the parsers of stored forms.
//!
//! `PROPTEST_CASES` and `PROPTEST_RNG_SEED` make a longer campaign, or another one.

#[path = "../common/mod.rs"]
mod common;
mod forms;
mod groups;
mod mangle;
mod scif;
mod shm_notes;
mod shm_ring;
mod software_node;
mod tcp;
mod unix;
mod victim;
