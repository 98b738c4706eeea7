//! selvedge as an external libfabric provider, `libselvedge_fi.so`.
//!
//! `abi` declares libfabric's types. `calls` holds the functions that C calls and every `unsafe`
//! block; it turns pointers into Rust values for `discovery` and `objects`, which translate them
//! onto selvedge's API. That includes hidden items, so the two are released together.

mod abi;
#[allow(unsafe_code)]
mod calls;
mod code;
mod discovery;
mod naming;
mod objects;
mod settings;
