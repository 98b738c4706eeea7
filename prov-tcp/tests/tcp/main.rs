//! What the provider adds to the conformance suite's promises.

mod exposure;
mod halves;
mod links;
mod namesakes;
#[cfg(feature = "root-tests")]
mod namespaces;
mod node;
mod relayed;
mod resets;
mod strangers;
