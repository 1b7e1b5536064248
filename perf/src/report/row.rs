//! One line of results: samples, their ratios, and what they come to.

use std::fmt;

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Unit {
    Gigabits,
    Kilopackets,
    Kilorequests,
    CpuPerGigabyte,
    Flows,
    Percent,
    PercentOfCore,
    Mebibytes,
    Milliseconds,
    Microseconds,
    Seconds,
}

impl Unit {
    fn symbol(self) -> &'static str {
        match self {
            Self::Gigabits => "Gbit/s",
            Self::Kilopackets => "kpps",
            Self::Kilorequests => "k/s",
            Self::CpuPerGigabyte => "s/GB",
            Self::Flows => "flows",
            Self::Percent => "%",
            Self::PercentOfCore => "% of a core",
            Self::Mebibytes => "MiB",
            Self::Milliseconds => "ms",
            Self::Microseconds => "µs",
            Self::Seconds => "s",
        }
    }

    fn more_is_better(self) -> bool {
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

/// A median, and an interval that holds the true one with 95% confidence. With fewer than six
/// rounds there is no such interval, and the lowest and the highest stand for it.
#[derive(Clone, Copy, Debug, PartialEq)]
struct Spread {
    lowest: f64,
    median: f64,
    highest: f64,
}

impl Spread {
    /// `values` has at least one round.
    fn of(values: &[f64]) -> Self {
        let mut sorted = values.to_vec();
        sorted.sort_by(f64::total_cmp);
        let last = sorted.len() - 1;
        let median = sorted[last / 2].midpoint(sorted[last.div_ceil(2)]);
        let outside = left_out(sorted.len());
        Self { lowest: sorted[outside], median, highest: sorted[last - outside] }
    }

    fn range(self) -> String {
        format!("({} to {})", significant(self.lowest), significant(self.highest))
    }
}

/// How many of `count` sorted samples lie below the interval, and how many above. Each falls below
/// the true median as often as a coin shows heads, whatever their distribution.
fn left_out(count: usize) -> usize {
    let mut exactly = (0..count).map(|_| 0.5).product::<f64>();
    let mut at_most = 0.0;
    let rare = (0..count).take_while(|&heads| {
        at_most += exactly;
        exactly *= (count - heads) as f64 / (heads + 1) as f64;
        at_most <= 0.025
    });
    rare.count().saturating_sub(1)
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
enum Outcome {
    Met,
    Missed,
    /// The target lies within the interval.
    Undecided,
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

    fn spread(&self) -> Spread {
        Spread::of(&self.figures())
    }

    fn outcome(&self) -> Outcome {
        let Spread { lowest, highest, .. } = self.spread();
        match self.target {
            Some(Target::AtLeast(bound)) if lowest >= bound => Outcome::Met,
            Some(Target::AtLeast(bound)) if highest >= bound => Outcome::Undecided,
            Some(Target::AtMost(bound)) if highest <= bound => Outcome::Met,
            Some(Target::AtMost(bound)) if lowest <= bound => Outcome::Undecided,
            Some(Target::AlwaysZero) if self.figures().iter().all(|&it| it == 0.0) => Outcome::Met,
            Some(_) => Outcome::Missed,
            None if self.against.is_none() => Outcome::Stated,
            None if (lowest..=highest).contains(&1.0) => Outcome::Unclear,
            None if (lowest > 1.0) == self.value.unit.more_is_better() => Outcome::Better,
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
            Outcome::Undecided => "undecided",
            Outcome::Better => "better",
            Outcome::Worse => "worse",
            Outcome::Unclear => "no clear difference",
            Outcome::Stated => "",
        };
        [self.measure.clone(), value, against, ratio, format!("{outcome}{target}")]
    }
}

/// Three significant digits, or all before the point.
fn significant(value: f64) -> String {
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
        row.at_least(5.0);
        assert_eq!(row.cells()[3..], ["0.500 (0.500 to 4.00)", "**missed**: at least 5"]);
    }

    #[test]
    fn the_interval_is_that_of_the_sign_test() {
        assert_eq!([1, 5, 6, 8, 9, 15, 40, 60, 100].map(left_out), [0, 0, 0, 0, 1, 3, 13, 21, 39]);
    }

    #[test]
    fn a_target_is_met_or_missed_only_outside_the_interval() {
        use Outcome::{Met, Missed, Undecided};
        let mut row =
            row(Unit::Gigabits, &[1.0, 2.0, 3.0, 4.0, 5.0, 6.0, 7.0, 8.0, 9.0], &[1.0; 9]);
        let mut outcomes = |set: fn(&mut Row, f64)| {
            [1.5, 2.5, 7.5, 8.5].map(|bound| (set(&mut row, bound), row.outcome()).1)
        };
        assert_eq!(outcomes(Row::at_least), [Met, Undecided, Undecided, Missed]);
        assert_eq!(outcomes(Row::at_most), [Missed, Undecided, Undecided, Met]);
    }

    #[test]
    fn a_loss_in_one_round_misses_a_target_of_none() {
        let lost = |values: &[f64]| Row { against: None, ..row(Unit::Percent, values, &[]) };
        assert_eq!(lost(&[0.0; 3]).cells()[1..], ["x: 0 % (0 to 0)", "", "", ""]);
        for (last, outcome) in [(0.0, Outcome::Met), (1.0, Outcome::Missed)] {
            let mut row = lost(&[[0.0; 9].as_slice(), &[last]].concat());
            row.always_zero();
            assert_eq!(row.outcome(), outcome);
        }
    }

    #[test]
    fn a_difference_counts_if_the_interval_leaves_out_equality() {
        let outcome = |unit, values: [f64; 3]| row(unit, &values, &[1.0; 3]).outcome();
        assert_eq!(outcome(Unit::Gigabits, [1.2, 1.2, 1.01]), Outcome::Better);
        assert_eq!(outcome(Unit::Microseconds, [1.2; 3]), Outcome::Worse);
        assert_eq!(outcome(Unit::Gigabits, [1.2, 1.2, 0.9]), Outcome::Unclear);
    }
}
