//! Decides which polls look at the network as well. Such a look costs more than a local message does.

/// The most polls between two looks. So seldom, a look is first left to the [lookout](crate::transport::lookout).
const LONGEST_GAP: i32 = 8191;

/// After network traffic every poll looks. Each look in vain that follows local traffic then widens the gap.
pub(super) struct Pacing {
    countdown: i32,
    gap: i32,
    /// The local transport's, at the last look.
    odometer: u64,
}

impl Default for Pacing {
    fn default() -> Self {
        Self { countdown: LONGEST_GAP, gap: LONGEST_GAP, odometer: 0 }
    }
}

impl Pacing {
    /// Counts a poll. If a look is due, [`handle_look`](Self::handle_look) must follow.
    #[inline(always)]
    pub fn is_look_due(&mut self) -> bool {
        self.countdown -= 1;
        self.countdown < 0
    }

    pub fn look_now(&mut self) {
        self.countdown = 0;
    }

    pub fn is_network_quiet(&self) -> bool {
        self.gap == LONGEST_GAP
    }

    pub fn handle_network_traffic(&mut self) {
        (self.countdown, self.gap) = (0, 0);
    }

    pub fn handle_look(&mut self, has_news: bool, has_peers: bool, odometer: u64) {
        let has_local_traffic = std::mem::replace(&mut self.odometer, odometer) != odometer;
        if has_news {
            return self.handle_network_traffic();
        }
        if has_local_traffic || !has_peers {
            self.gap = LONGEST_GAP.min(4 * self.gap + 3);
        }
        self.countdown = self.gap;
    }
}

#[test]
fn local_traffic_soon_stops_paying_for_looks_and_never_stops_them() {
    let mut pacing = Pacing::default();
    let mut looks_in = |polls, is_local| {
        pacing.handle_network_traffic();
        let poll = |count| {
            pacing
                .is_look_due()
                .then(|| pacing.handle_look(false, true, if is_local { count } else { 0 }))
        };
        (1..=polls).filter_map(poll).count()
    };
    assert_eq!(
        [looks_in(10_000, false), looks_in(1000, true), looks_in(100_000, true)],
        [10_000, 5, 18]
    );
}
