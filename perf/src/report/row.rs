//! One line of results: samples, their ratios, and what they come to.

use std::fmt;

use serde::{Deserialize, Serialize};

/// A ratio this close to 1 is no difference, however steady it is.
const NEGLIGIBLE: f64 = 0.03;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Unit {
    Gigabits,
    Kilopackets,
    Kilorequests,
    CpuPerGigabyte,
    CpuPerPacket,
    Percent,
    PercentOfCore,
    Mebibytes,
    Milliseconds,
    Microseconds,
    Nanoseconds,
}

impl Unit {
    fn symbol(self) -> &'static str {
        match self {
            Self::Gigabits => "Gbit/s",
            Self::Kilopackets => "kpps",
            Self::Kilorequests => "k/s",
            Self::CpuPerGigabyte => "s/GB",
            Self::CpuPerPacket => "µs/packet",
            Self::Percent => "%",
            Self::PercentOfCore => "% of a core",
            Self::Mebibytes => "MiB",
            Self::Milliseconds => "ms",
            Self::Microseconds => "µs",
            Self::Nanoseconds => "ns",
        }
    }

    pub(super) fn more_is_better(self) -> bool {
        matches!(self, Self::Gigabits | Self::Kilopackets | Self::Kilorequests)
    }
}

/// What one subject gave in each round.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Series {
    pub label: String,
    pub unit: Unit,
    pub values: Vec<f64>,
}

impl Series {
    pub fn new(label: &str, unit: Unit) -> Self {
        Self { label: label.into(), unit, values: Vec::new() }
    }

    pub fn median(&self) -> f64 {
        median(&self.values)
    }
}

/// `values` has at least one.
pub fn median(values: &[f64]) -> f64 {
    Spread::of(values).median
}

impl fmt::Display for Series {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let median = significant(self.median());
        write!(f, "{}: {median} {}", self.label, self.unit.symbol())
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Spread {
    pub lowest: f64,
    pub median: f64,
    pub highest: f64,
}

impl Spread {
    /// `values` has at least one round.
    fn of(values: &[f64]) -> Self {
        let mut sorted = values.to_vec();
        sorted.sort_by(f64::total_cmp);
        let last = sorted.len() - 1;
        let median = sorted[last / 2].midpoint(sorted[last.div_ceil(2)]);
        Self { lowest: sorted[0], median, highest: sorted[last] }
    }

    fn range(self) -> String {
        format!("({} to {})", significant(self.lowest), significant(self.highest))
    }
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Target {
    /// A bound on the median, as is the next.
    AtLeast(f64),
    AtMost(f64),
    /// Zero in every round, since a median would hide a loss in a few.
    AlwaysZero,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Outcome {
    Met,
    Missed,
    Better,
    Worse,
    Unclear,
    /// A figure with no target, and nothing to compare it with.
    Stated,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Row {
    pub measure: String,
    pub value: Series,
    /// With this, the row is about the ratio of the two in each round.
    pub against: Option<Series>,
    pub target: Option<Target>,
}

impl Row {
    pub fn at_least(&mut self, bound: f64) {
        self.target = Some(Target::AtLeast(bound));
    }

    pub fn at_most(&mut self, bound: f64) {
        self.target = Some(Target::AtMost(bound));
    }

    pub fn always_zero(&mut self) {
        self.target = Some(Target::AlwaysZero);
    }

    fn figures(&self) -> Vec<f64> {
        let Some(against) = &self.against else { return self.value.values.clone() };
        self.value.values.iter().zip(&against.values).map(|(value, base)| value / base).collect()
    }

    pub(super) fn spread(&self) -> Spread {
        Spread::of(&self.figures())
    }

    /// Without a target, a difference counts if four rounds in five agree on its direction.
    pub(super) fn outcome(&self) -> Outcome {
        let (figures, median) = (self.figures(), self.spread().median);
        let agreeing = figures.iter().filter(|&&ratio| (ratio > 1.0) == (median > 1.0)).count();
        let clear = (median - 1.0).abs() > NEGLIGIBLE && agreeing * 5 >= figures.len() * 4;
        match self.target {
            Some(Target::AtLeast(bound)) if median >= bound => Outcome::Met,
            Some(Target::AtMost(bound)) if median <= bound => Outcome::Met,
            Some(Target::AlwaysZero) if self.spread().highest == 0.0 => Outcome::Met,
            Some(_) => Outcome::Missed,
            None if self.against.is_none() => Outcome::Stated,
            None if !clear => Outcome::Unclear,
            None if (median > 1.0) == self.value.unit.more_is_better() => Outcome::Better,
            None => Outcome::Worse,
        }
    }

    pub(super) fn cells(&self) -> [String; 5] {
        let spread = self.spread();
        let [value, against, ratio] = match &self.against {
            Some(against) => {
                let ratio = format!("{} {}", significant(spread.median), spread.range());
                [self.value.to_string(), against.to_string(), ratio]
            }
            None => [format!("{} {}", self.value, spread.range()), String::new(), String::new()],
        };
        let target = match self.target {
            Some(Target::AtLeast(bound)) => format!(": at least {bound}"),
            Some(Target::AtMost(bound)) => format!(": at most {bound}"),
            Some(Target::AlwaysZero) => ": none in any round".into(),
            None => String::new(),
        };
        let outcome = match self.outcome() {
            Outcome::Met => "met",
            Outcome::Missed => "**missed**",
            Outcome::Better => "better",
            Outcome::Worse => "worse",
            Outcome::Unclear => "no clear difference",
            Outcome::Stated => "",
        };
        [self.measure.clone(), value, against, ratio, format!("{outcome}{target}")]
    }
}

/// Three significant digits, or all before the point.
pub(super) fn significant(value: f64) -> String {
    if value == 0.0 {
        return "0".into();
    }
    let decimals = [100.0, 10.0, 1.0].into_iter().take_while(|&bound| value < bound).count();
    format!("{value:.decimals$}")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn row(unit: Unit, values: &[f64], against: &[f64]) -> Row {
        let series = |values: &[f64]| Series { values: values.to_vec(), ..Series::new("x", unit) };
        let (value, against) = (series(values), Some(series(against)));
        Row { measure: String::new(), value, against, target: None }
    }

    #[test]
    fn the_ratio_is_taken_within_each_round() {
        let mut row = row(Unit::Gigabits, &[1.0, 10.0, 40.0], &[2.0, 20.0, 10.0]);
        assert_eq!(row.spread(), Spread { lowest: 0.5, median: 0.5, highest: 4.0 });
        row.at_least(0.75);
        assert_eq!(row.cells()[3..], ["0.500 (0.500 to 4.00)", "**missed**: at least 0.75"]);
        row.at_most(0.5);
        assert_eq!(row.outcome(), Outcome::Met);
    }

    #[test]
    fn a_loss_in_one_round_misses_a_target_of_none() {
        let lost = |values: &[f64]| Row { against: None, ..row(Unit::Percent, values, &[]) };
        assert_eq!(lost(&[0.0; 3]).cells()[1..], ["x: 0 % (0 to 0)", "", "", ""]);
        for (last, outcome) in [(0.0, Outcome::Met), (1.0, Outcome::Missed)] {
            let mut row = lost(&[0.0, 0.0, last]);
            row.always_zero();
            assert_eq!(row.outcome(), outcome);
        }
    }

    #[test]
    fn a_gain_has_to_be_steady_and_not_negligible() {
        let outcome = |unit, values: [f64; 5]| row(unit, &values, &[1.0; 5]).outcome();
        assert_eq!(outcome(Unit::Gigabits, [1.2, 1.2, 1.2, 1.2, 0.9]), Outcome::Better);
        assert_eq!(outcome(Unit::Microseconds, [1.2; 5]), Outcome::Worse);
        assert_eq!(outcome(Unit::Gigabits, [1.2, 1.2, 1.2, 0.9, 0.9]), Outcome::Unclear);
        assert_eq!(outcome(Unit::Gigabits, [1.02; 5]), Outcome::Unclear);
    }
}
