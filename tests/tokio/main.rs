//! The tokio adapter, on each provider that needs no device and on both kinds of runtime.
#![cfg(feature = "tokio")]

mod closing;
mod connections;
mod dropping;
mod operations;
mod races;
mod rig;
mod room;
mod streams;
