//! What the SCIF drivers do, as far as the safe API can reach it.
//!
//! These run on the device where there is one, and otherwise on the software node. Where the two
//! differ, a test says what each does.
#![allow(unsafe_code)]

mod connecting;
mod fences;
mod forking;
mod mapping;
mod ports;
mod rig;
mod stream;
mod transfers;
mod windows;
