//! Operations as futures, under tokio.
