//! How much extra space layouts may take.

use std::fmt;
use std::str::FromStr;

use bytesize::ByteSize;

/// The extra space that layouts may take, written as `20%` or `50GiB`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Budget {
    /// A fraction of the data's size, where 1 is 100%.
    Share(f64),
    /// A number of bytes.
    Total(u64),
}

impl Budget {
    /// The budget as a fraction of `bytes` of data.
    pub fn share_of(self, bytes: f64) -> f64 {
        match self {
            Self::Share(share) => share,
            Self::Total(total) => total as f64 / bytes.max(1.0),
        }
    }
}

impl FromStr for Budget {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let text = text.trim();
        let budget = match text.strip_suffix('%') {
            Some(percent) => (percent.trim().parse::<f64>().ok())
                .filter(|percent| (0.0..=1e9).contains(percent))
                .map(|percent| Self::Share(percent / 100.0)),
            // A small bare number such as 20 or 0.2 is surely meant as a share, not as bytes, so it
            // is refused.
            None if text.parse::<f64>().is_ok_and(|bytes| bytes != 0.0 && bytes <= 100.0) => None,
            None => text.parse::<ByteSize>().ok().map(|size| Self::Total(size.as_u64())),
        };
        budget.ok_or("give a share such as 20%, or a size such as 50GiB")
    }
}

impl fmt::Display for Budget {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match *self {
            Self::Share(share) => write!(f, "{}%", (share * 1e8).round() / 1e6),
            Self::Total(total) => write!(f, "{total}B"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_budget_is_a_share_or_a_size_and_never_a_guess() {
        assert_eq!("7 %".parse(), Ok(Budget::Share(0.07)));
        assert_eq!("2MiB".parse(), Ok(Budget::Total(2 << 20)));
        assert_eq!("0".parse(), Ok(Budget::Total(0)));
        assert_eq!([Budget::Share(0.07), Budget::Total(9)].map(|b| b.to_string()), ["7%", "9B"]);
        for bad in ["20", "0.2", "-5%", "-1", "nan%", "lots", ""] {
            assert!(bad.parse::<Budget>().is_err(), "{bad}");
        }
    }
}
