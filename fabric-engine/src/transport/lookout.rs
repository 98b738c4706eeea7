//! Spares a program that spins the system calls that look for new peers, bells and deaths.

use std::os::fd::BorrowedFd;
use std::time::{Duration, Instant};

use super::aio;

/// So many looks in a row, over so long, must have found nothing. A lookout is slow to dismiss, so
/// a program that sleeps or ends soon is better off without.
const FRUITLESS_LOOKS: u32 = 16;
const LULL: Duration = Duration::from_millis(100);

enum Post {
    Unmade,
    /// The user or the system allows no AIO, or no more of it.
    Refused,
    Vacant(aio::Context),
    Held(aio::Context),
}

/// Has the kernel watch an epoll fd, and say in memory when it is worth a look.
pub struct Lookout {
    post: Post,
    /// When the looks began to find nothing, and how many there have been.
    lull: Option<(Instant, u32)>,
}

impl Lookout {
    pub fn new(is_allowed: bool) -> Self {
        Self { post: if is_allowed { Post::Unmade } else { Post::Refused }, lull: None }
    }

    /// Whether a look would surely find nothing.
    pub fn sees_nothing(&self) -> bool {
        matches!(&self.post, Post::Held(context) if !context.has_completed())
    }

    /// Notes a look that found something, or a sleep.
    pub fn end_lull(&mut self) {
        self.lull = None;
    }

    /// Notes a look at `epoll` that found nothing, made because it was not known to be quiet.
    pub fn found_nothing(&mut self, epoll: BorrowedFd<'_>) {
        let (since, looks) = self.lull.get_or_insert_with(|| (Instant::now(), 0));
        *looks += 1;
        if *looks >= FRUITLESS_LOOKS && since.elapsed() >= LULL {
            self.end_lull();
            self.take_post(epoll);
        }
    }

    fn take_post(&mut self, epoll: BorrowedFd<'_>) {
        let context = match std::mem::replace(&mut self.post, Post::Refused) {
            Post::Unmade => aio::Context::new(),
            Post::Refused => return,
            Post::Vacant(context) | Post::Held(context) => Ok(context),
        };
        match context {
            Ok(mut context) => {
                let post = if context.watch(epoll).is_ok() { Post::Held } else { Post::Vacant };
                self.post = post(context);
            }
            Err(error) => tracing::debug!(%error, "no AIO, so polling makes system calls"),
        }
    }
}
