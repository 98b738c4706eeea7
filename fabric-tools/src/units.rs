//! Sizes and counts, as users type them and as fi_pingpong prints them.

use std::num::NonZeroU64;

/// The message sizes that one `-S` value stands for.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Sizes {
    One(usize),
    All,
}

pub const DEFAULT_SIZES: [usize; 6] = [64, 256, 1 << 10, 4 << 10, 64 << 10, 1 << 20];

/// 0, 1, and each power of two up to 4 MiB with the size half-way to the next.
pub fn all_sizes() -> impl Iterator<Item = usize> {
    [0, 1].into_iter().chain((1..=22).flat_map(|power| [1 << power, 3 << (power - 1)]))
}

/// A number with one of the units that `scale_of` knows. The table prints such as 1.5k, so those can be typed too.
fn parse_scaled(text: &str, scale_of: impl Fn(&str) -> Option<usize>) -> Option<usize> {
    let text = text.trim().to_lowercase();
    let number = text.trim_end_matches(char::is_alphabetic);
    let unit = scale_of(&text[number.len()..])?;
    let (whole, fraction) = number.trim().split_once('.').unwrap_or((number.trim(), ""));
    let scale = 10usize.checked_pow(fraction.len() as u32)?;
    let scaled = format!("{whole}{fraction}").parse::<usize>().ok()?.checked_mul(unit)?;
    scaled.is_multiple_of(scale).then_some(scaled / scale)
}

pub fn parse_sizes(text: &str) -> Result<Sizes, &'static str> {
    if text.trim().eq_ignore_ascii_case("all") {
        return Ok(Sizes::All);
    }
    let size = parse_scaled(text, |unit| match unit {
        "" | "b" => Some(1),
        "k" | "kb" | "kib" => Some(1 << 10),
        "m" | "mb" | "mib" => Some(1 << 20),
        "g" | "gb" | "gib" => Some(1 << 30),
        _ => None,
    });
    size.map(Sizes::One).ok_or("write a whole number of bytes, such as 4096, 4k or 4KiB, or all")
}

/// Counts have decimal units, as they do in the table.
pub fn parse_count(text: &str) -> Result<NonZeroU64, &'static str> {
    let count = parse_scaled(text, |unit| match unit {
        "" => Some(1),
        "k" => Some(1000),
        "m" => Some(1_000_000),
        "b" | "g" => Some(1_000_000_000),
        _ => None,
    });
    count
        .and_then(|count| NonZeroU64::new(count as u64))
        .ok_or("write a count of at least 1, such as 1000, 1k or 2m")
}

/// Bytes in binary units, with one decimal under ten.
pub fn show_size(bytes: u64) -> String {
    let units = [(1 << 30, "g"), (1 << 20, "m"), (1 << 10, "k")];
    let (unit, suffix) = units.into_iter().find(|(unit, _)| bytes >= *unit).unwrap_or((1, ""));
    match (bytes / unit, bytes % unit * 10 / unit) {
        (whole @ ..10, tenths @ 1..) => format!("{whole}.{tenths}{suffix}"),
        (whole, _) => format!("{whole}{suffix}"),
    }
}

/// A count in decimal units, rounded down.
pub fn show_count(count: u64) -> String {
    let units = [(1_000_000_000, "b"), (1_000_000, "m"), (1000, "k")];
    let (unit, suffix) = units.into_iter().find(|(unit, _)| count >= *unit).unwrap_or((1, ""));
    format!("{}{suffix}", count / unit)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { cases: 2000, rng_seed: RngSeed::Fixed(8), failure_persistence: None, ..Default::default() })]

        #[test]
        fn a_size_is_exact_or_refused(
            (whole, fraction) in (prop_oneof![0..5000u128, 0..1u128 << 65], "(5|25|[0-9]{0,3})"),
            (power, suffix) in (0..4usize, "(b|B)?"),
        ) {
            let text = format!("{whole}.{fraction}{}{suffix}", ["", "k", "M", "g"][power]);
            let scale = 10u128.pow(fraction.len() as u32);
            let scaled = (whole * scale + fraction.parse().unwrap_or(0)) << (10 * power);
            let exact = usize::try_from(scaled).ok().filter(|_| scaled.is_multiple_of(scale));
            prop_assert_eq!(parse_sizes(&text).ok(), exact.map(|scaled| Sizes::One(scaled / scale as usize)));
        }

        #[test]
        fn text_with_no_digit_is_no_size(text in "[-+. kmgibİ]{0,6}|[0-9.]{0,25}(?s:.){0,4}") {
            let is_size = matches!(parse_sizes(&text), Ok(Sizes::One(_)));
            prop_assert!(!is_size || text.contains(|c: char| c.is_ascii_digit()));
        }
    }

    #[test]
    fn every_size_of_the_sweep_is_typed_as_it_is_printed() {
        assert_eq!((all_sizes().count(), all_sizes().last()), (46, Some(6 << 20)));
        for size in all_sizes() {
            assert_eq!(parse_sizes(&show_size(size as u64)), Ok(Sizes::One(size)));
        }
    }

    #[test]
    fn units_are_binary_and_nonsense_is_refused() {
        for text in ["4096", "4k", "4K", "4KiB", "4 kB"] {
            assert_eq!(parse_sizes(text), Ok(Sizes::One(4096)));
        }
        for text in ["", "k", "-1", "1.5", "4x", "1e3", "99999999999999999999", "99999999999999g"] {
            assert!(parse_sizes(text).is_err(), "{text:?}");
        }
    }
}
