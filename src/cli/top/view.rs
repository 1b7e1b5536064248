//! The screen: two graphs for the interface, a table of peers, and one of lanes.

use ratatui::Frame;
use ratatui::layout::Constraint::{Fill, Length, Max, Min};
use ratatui::layout::{Constraint, Layout, Rect};
use ratatui::style::{Color, Style, Stylize};
use ratatui::text::Line;
use ratatui::widgets::{
    Block, BorderType, Cell, RenderDirection, Row, Sparkline, Table, TableState,
};

use super::history::{History, ROW_SAMPLES, Rates, Series};
use crate::cli::status::{codel_drops, drops, round_trip, state};
use crate::cli::text::{count, delay, duration, plain, rate};
use crate::daemon::status::{Peer, PeerState, Status};

const BARS: [char; 9] = [' ', '▁', '▂', '▃', '▄', '▅', '▆', '▇', '█'];
/// The minimum full scale, so that a stray packet does not fill a graph.
const MIN_SCALE: f64 = 100e3;
/// The terminal width from which packet rates are shown.
const WIDE: u16 = 130;
/// The terminal width from which the peers' devices are shown.
const MEDIUM: u16 = 100;

pub fn draw(frame: &mut Frame<'_>, history: &History, peers: &mut TableState, by_rate: bool) {
    let (status, area) = (&history.status, frame.area());
    let lanes = u16::try_from(status.lanes.len() + 3).unwrap_or(u16::MAX).min(area.height / 3);
    let rows = [Length(1), Max(area.height / 3), Min(4), Max(lanes), Length(1)];
    let [top, graphs, middle, bottom, keys] = Layout::vertical(rows).areas(area);
    let [left, right] = Layout::horizontal([Fill(1); 2]).areas(graphs);

    frame.render_widget(headline(status), top);
    graph(frame, left, &history.total, "receive", Color::Cyan, |r| (r.rx_bits, r.rx_packets));
    graph(frame, right, &history.total, "send", Color::Magenta, |r| (r.tx_bits, r.tx_packets));
    frame.render_stateful_widget(peer_table(history, by_rate, area.width), middle, peers);
    frame.render_widget(lane_table(history, area.width), bottom);
    let order = if by_rate { "name" } else { "rate" };
    let footer = match (&history.error, status.warnings.first()) {
        (Some(error), _) => plain(&format!(" {error}")).red().bold(),
        (_, Some(warning)) => plain(&format!(" {warning}")).yellow(),
        _ => format!(" q quit   s sort by {order}   ↑↓ scroll").dim(),
    };
    frame.render_widget(footer, keys);
}

fn headline(status: &Status) -> Line<'static> {
    let (up, all) = status.peers_up();
    let devices =
        status.devices.iter().map(|device| format!("{} ({})  ", device.name, device.kind));
    let drops = drops(status);
    let text = format!(
        "  {}MTU {}  up {}  {up} of {} up  drops: {drops}",
        devices.collect::<String>(),
        status.mtu,
        duration(status.uptime_seconds),
        count(all, "peer"),
    );
    Line::from(vec![plain(&format!(" {}", status.interface)).bold(), plain(&text).into()])
}

fn block(title: String) -> Block<'static> {
    let title = Line::from(title).bold().not_dim();
    Block::bordered().border_type(BorderType::Rounded).border_style(Style::new().dim()).title(title)
}

/// `value` on a scale from 0 to `steps`, rounded up so that any traffic is visible.
#[allow(clippy::cast_possible_truncation, clippy::cast_sign_loss, reason = "it is clamped")]
fn level(value: f64, peak: f64, steps: u16) -> u16 {
    ((value / peak.max(MIN_SCALE)).clamp(0.0, 1.0) * f64::from(steps)).ceil() as u16
}

fn graph(
    frame: &mut Frame<'_>,
    area: Rect,
    series: &Series,
    title: &str,
    colour: Color,
    pick: fn(&Rates) -> (f64, f64),
) {
    let shown = series.rates.iter().take(area.width.saturating_sub(2).into()).map(|r| pick(r).0);
    let peak = shown.clone().fold(0.0, f64::max);
    let (bits, packets) = pick(&series.latest());
    let title = format!(" {title} {}, {} ", rate(bits, "bit/s"), rate(packets, "pkt/s"));
    let peak_label = Line::from(format!(" peak {} ", rate(peak, "bit/s"))).right_aligned();
    let graph = Sparkline::default()
        .block(block(title).title_bottom(peak_label))
        .direction(RenderDirection::RightToLeft)
        .data(shown.map(|bits| u64::from(level(bits, peak, 1000))))
        .max(1000)
        .fg(colour);
    frame.render_widget(graph, area);
}

/// A table whose rows have the given cells, then rates and a graph. `heads` has the title and the
/// width of each given column.
fn table<'a, const N: usize>(
    title: &str,
    heads: [(&'static str, u16); N],
    rows: Vec<([Cell<'a>; N], &Series)>,
    width: u16,
) -> Table<'a> {
    let figures = if width >= WIDE { 4 } else { 2 };
    let mut widths = heads.map(|(_, width)| width).to_vec();
    widths.extend([12].repeat(figures));
    let room = usize::from(width.saturating_sub(widths.iter().map(|w| w + 1).sum::<u16>() + 3));
    let room = room.min(ROW_SAMPLES);
    let right = |text: String| Cell::from(Line::from(text).right_aligned());

    // One scale for all rows, so that they can be compared.
    let shown = rows.iter().flat_map(|(_, series)| series.rates.iter().take(room));
    let peak = shown.map(Rates::bits).fold(0.0, f64::max);
    let rows = rows.into_iter().map(|(cells, series)| {
        let now = series.latest();
        let bits = [now.rx_bits, now.tx_bits].map(|bits| rate(bits, "bit/s"));
        let packets = [now.rx_packets, now.tx_packets].map(|packets| rate(packets, "pkt/s"));
        let bar = |rates: &Rates| BARS[usize::from(level(rates.bits(), peak, 8))];
        let bars: String = series.rates.iter().take(room).rev().map(bar).collect();
        let numbers = bits.into_iter().chain(packets).take(figures).map(right);
        Row::new(cells.into_iter().chain(numbers).chain([right(bars).green()]))
    });
    let names = ["receive", "send", "packets in", "packets out"].map(String::from);
    let header = heads
        .map(|(head, _)| Cell::from(head))
        .into_iter()
        .chain(names.into_iter().take(figures).map(right));
    let widths = widths.into_iter().map(Constraint::Length).chain([Fill(1)]);
    Table::new(rows.collect::<Vec<_>>(), widths)
        .header(Row::new(header).dim())
        .block(block(format!(" {title} ")))
        .row_highlight_style(Style::new().reversed())
}

fn peer_table(history: &History, by_rate: bool, width: u16) -> Table<'_> {
    let row = |peer: &Peer| {
        let colour = match peer.state {
            PeerState::Up | PeerState::Idle => Color::Green,
            PeerState::Down | PeerState::Unreachable => Color::Red,
            PeerState::Left => Color::Reset,
            PeerState::Connecting | PeerState::Stalled => Color::Yellow,
        };
        let credits: u64 = peer.connections.iter().map(|each| each.credits).sum();
        let path = peer.connections.first().map(|first| format!("{}, {credits}", first.device));
        let cells = [
            plain(&peer.name).into(),
            Cell::from(state(peer.state).0).fg(colour),
            plain(&path.unwrap_or_default()).into(),
            round_trip(peer).into(),
            delay(peer.queue.delay_seconds).into(),
            rate(peer.queue.marks as f64, "").into(),
            rate(codel_drops(peer) as f64, "").into(),
        ];
        (cells, &history.peers[&peer.name])
    };
    let mut rows: Vec<_> = history.status.peers.iter().map(row).collect();
    if by_rate {
        rows.sort_by(|(_, a), (_, b)| b.latest().bits().total_cmp(&a.latest().bits()));
    }
    let path = ("device, credits", if width >= MEDIUM { 15 } else { 0 });
    let name = ("name", if width >= MEDIUM { 14 } else { 8 });
    let heads = [name, ("state", 10), path, ("rtt", 7), ("delay", 7), ("marks", 6), ("CoDel", 6)];
    table("peers", heads, rows, width)
}

fn lane_table(history: &History, width: u16) -> Table<'_> {
    let lanes = (0..).zip(&history.status.lanes).zip(&history.lanes);
    let rows = lanes.map(|((index, lane), series)| {
        let connections = history.status.peers.iter().flat_map(|peer| &peer.connections);
        let own = connections.filter(|connection| connection.lane == index).count();
        let free = format!("{} of {}", lane.send_buffers_free, lane.send_buffers);
        ([index.to_string(), own.to_string(), free].map(Cell::from), series)
    });
    table("lanes", [("lane", 14), ("conns", 10), ("free buffers", 15)], rows.collect(), width)
}

#[cfg(test)]
mod tests {
    use std::time::{Duration, Instant};

    use ratatui::Terminal;
    use ratatui::backend::TestBackend;

    use super::*;

    #[test]
    fn any_size_draws_and_the_usual_one_shows_the_rates() {
        let mut status: Status =
            serde_json::from_str(include_str!("../../../tests/fixtures/status.json")).unwrap();
        let start = Instant::now();
        let mut history = History::new(status.clone(), start);
        status.peers[0].traffic.tx_bytes += 250_000_000;
        history.record(Ok(status), start + Duration::from_secs(2));
        let screen = |width, height| {
            let mut terminal = Terminal::new(TestBackend::new(width, height)).unwrap();
            terminal.draw(|frame| draw(frame, &history, &mut TableState::new(), true)).unwrap();
            terminal.backend().to_string()
        };
        for (width, height) in [(1, 1), (3, 50), (500, 2), (500, 200)] {
            assert_eq!(screen(width, height).lines().count(), usize::from(height));
        }
        assert!(screen(80, 24).contains("1.00 Gbit/s"), "{}", screen(80, 24));
        assert!(screen(80, 24).contains("1.25 ms 1.20 k 3"), "{}", screen(80, 24));
    }
}
