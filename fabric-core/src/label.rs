//! What a message shows to its receiver, and which messages a receive takes.
//!
//! Both are kept in the form that crosses the wire, so that nothing on a message's way branches on
//! whether it has a tag or data.

use crate::PeerId;

/// A message's tag and remote CQ data, either of which may be absent.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Label {
    /// 0 if absent, as `data` is.
    tag: u64,
    data: u64,
    present: u16,
}

impl Label {
    /// The bit of [`presence`](Self::presence) for a tag.
    pub const TAG: u16 = 1 << 9;
    /// The bit for data.
    pub const DATA: u16 = 1 << 10;

    /// A label with these parts.
    #[inline]
    pub fn new(tag: Option<u64>, data: Option<u64>) -> Self {
        let present =
            (u16::from(tag.is_some()) * Self::TAG) | (u16::from(data.is_some()) * Self::DATA);
        Self { tag: tag.unwrap_or_default(), data: data.unwrap_or_default(), present }
    }

    /// The label with these [`words`](Self::words) and this [`presence`](Self::presence).
    #[inline(always)]
    pub fn from_words([tag, data]: [u64; 2], presence: u16) -> Self {
        Self { tag, data, present: presence & (Self::TAG | Self::DATA) }
    }

    /// The tag and the data, whether or not they are present.
    #[inline(always)]
    pub fn words(self) -> [u64; 2] {
        [self.tag, self.data]
    }

    /// Which of the words count.
    #[inline(always)]
    pub fn presence(self) -> u16 {
        self.present
    }

    /// The tag.
    #[inline]
    pub fn tag(self) -> Option<u64> {
        (self.present & Self::TAG != 0).then_some(self.tag)
    }

    /// The same tag, alone.
    #[inline(always)]
    pub fn without_data(self) -> Self {
        Self { tag: self.tag, data: 0, present: self.present & Self::TAG }
    }

    /// The remote CQ data.
    #[inline]
    pub fn data(self) -> Option<u64> {
        (self.present & Self::DATA != 0).then_some(self.data)
    }
}

/// Which messages a receive or peek takes. Their builder methods set it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Filter {
    tag: u64,
    /// The bits of the tag that must be equal.
    mask: u64,
    /// The sender; `None` takes any.
    pub source: Option<PeerId>,
    /// [`Label::TAG`], or 0 to take untagged messages.
    tagged: u64,
}

impl Default for Filter {
    #[inline]
    fn default() -> Self {
        Self::new(None, 0, None)
    }
}

impl Filter {
    /// Takes messages with `tag`, or untagged ones, whatever their bits in `ignore` are.
    #[inline]
    pub fn new(tag: Option<u64>, ignore: u64, source: Option<PeerId>) -> Self {
        let Label { tag, present, .. } = Label::new(tag, None);
        Self { tag, mask: !ignore, source, tagged: present.into() }
    }

    /// The tag; `None` takes untagged messages.
    #[inline]
    pub fn tag(&self) -> Option<u64> {
        (self.tagged != 0).then_some(self.tag)
    }

    /// The bits of the tag that need not be equal.
    #[inline]
    pub fn ignored(&self) -> u64 {
        !self.mask
    }

    /// Whether a message with this label and sender passes.
    #[inline(always)]
    pub fn admits(&self, label: Label, sender: Option<PeerId>) -> bool {
        (self.tag ^ label.tag) & self.mask == 0
            && self.tagged == u64::from(label.present & Label::TAG)
            && (self.source.is_none() || PeerId::word(self.source) == PeerId::word(sender))
    }
}
