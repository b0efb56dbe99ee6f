//! The loss curve, drawn in characters.

const COLUMNS: usize = 60;
const ROWS: usize = 10;
/// A Braille character is two dots wide and four high. These are the dots' bits, by column and then row.
const DOTS: [[u32; 4]; 2] = [[0x01, 0x02, 0x04, 0x40], [0x08, 0x10, 0x20, 0x80]];
const BLANK_BRAILLE: u32 = 0x2800;

/// The plot, if there are enough steps for one.
pub fn draw(means: &[f64], steps: usize) -> Option<String> {
    let last = means.len().checked_sub(1).filter(|&last| last > 0)?;
    let low = means.iter().copied().reduce(f64::min)?;
    let high = means.iter().copied().reduce(f64::max)?;
    let dot_row_at = |x: usize| {
        let position = (x * last) as f64 / (2 * COLUMNS - 1) as f64;
        let left = means[position.floor() as usize];
        let right = means[position.ceil() as usize];
        let loss = left + (right - left) * position.fract();
        let depth = (high - loss) / (high - low).max(f64::MIN_POSITIVE);
        (depth.clamp(0.0, 1.0) * (4 * ROWS - 1) as f64).round() as usize
    };
    let mut cells = [[0; COLUMNS]; ROWS];
    for x in 0..2 * COLUMNS {
        let y = dot_row_at(x);
        let before = dot_row_at(x.saturating_sub(1));
        for y in y.min(before + 1)..=y.max(before.saturating_sub(1)) {
            cells[y / 4][x / 2] |= DOTS[x % 2][y % 4];
        }
    }
    let mut plot = String::from("training loss\n");
    for (row, cells) in cells.iter().enumerate() {
        let label = match row {
            0 => format!("{high:.3}"),
            _ if row == ROWS - 1 => format!("{low:.3}"),
            _ => String::new(),
        };
        let dots = |&bits: &u32| char::from_u32(BLANK_BRAILLE + bits).filter(|_| bits != 0).unwrap_or(' ');
        let line: String = cells.iter().map(dots).collect();
        plot += &format!("{label:>8} │{}\n", line.trim_end());
    }
    let end = format!("step {steps}");
    Some(plot + &format!("{:>8} └{}\n{:>10}1{end:>width$}", "", "─".repeat(COLUMNS), "", width = COLUMNS - 1))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_falling_loss_runs_from_top_left_to_bottom_right() {
        assert!(draw(&[2.0], 1).is_none());
        let plot = draw(&[2.0, 1.0], 2).unwrap();
        let lines: Vec<&str> = plot.lines().collect();
        assert!(lines[1].starts_with("   2.000 │⠉"), "{plot}");
        assert!(lines[ROWS].starts_with("   1.000 │ ") && lines[ROWS].ends_with('⣀'), "{plot}");
    }
}
