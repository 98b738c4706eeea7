//! Short cuts for the commonest send, receive and arrival.
//!
//! Each looks its objects up once for a whole run of messages, and either does the whole job or
//! changes nothing and leaves it to the general path. They move no structure whole.

mod arrive;
mod post;
mod send;
