//! Paddle's logging variable.

use tracing::Level;

/// The most detailed level to log: `default`, or more if `GLOG_v` asks for it. As in glog, junk counts as 0.
pub fn log_level(default: Level) -> Level {
    level(&std::env::var("GLOG_v").unwrap_or_default(), default)
}

fn level(verbosity: &str, default: Level) -> Level {
    default.max(match verbosity.trim().parse::<u64>().unwrap_or(0) {
        0 => default,
        1 => Level::INFO,
        2..10 => Level::DEBUG,
        10.. => Level::TRACE,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn glog_v_only_ever_adds_detail() {
        let levels = ["", "junk", "-1", "0", "1", "2", "9", " 10"].map(|text| level(text, Level::WARN).as_str());
        assert_eq!(levels, ["WARN", "WARN", "WARN", "WARN", "INFO", "DEBUG", "DEBUG", "TRACE"]);
        assert_eq!(level("1", Level::DEBUG), Level::DEBUG);
    }
}
