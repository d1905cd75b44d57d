use std::{sync::Arc, time::Duration};

use humantime::format_duration;
use parking_lot::Mutex;

use crate::{Error, engine::Timing, name::check_label};

/// The settings of one [`Handle`](crate::Handle). They are checked when the handle is made.
///
/// ```
/// # use {lease_core::Options, std::time::Duration};
/// let options = Options::new().ttl(Duration::from_secs(30)).owner("worker-7");
/// ```
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Options {
    pub(crate) ttl: Option<Duration>,
    pub(crate) margin: Option<Duration>,
    pub(crate) grace: Option<Duration>,
    pub(crate) request_timeout: Option<Duration>,
    pub(crate) owner: Option<Arc<str>>,
    pub(crate) is_recipe: bool,
}

impl Options {
    /// The shortest TTL.
    pub const MIN_TTL: Duration = Duration::from_millis(100);
    /// The longest TTL.
    pub const MAX_TTL: Duration = Duration::from_hours(24);
    /// The TTL unless one is set.
    pub const DEFAULT_TTL: Duration = Duration::from_secs(15);

    /// The request timeout at the default TTL, and the least that a shorter TTL gets.
    pub(crate) const DEFAULT_REQUEST_TIMEOUT: Duration = Duration::from_secs(2);
    const LONGEST_DEFAULT_REQUEST_TIMEOUT: Duration = Duration::from_secs(10);

    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// How long the store keeps a grant that is not renewed, and so how long a dead holder blocks
    /// its successor. From 100 ms to 24 h; the default is 15 s. A store that can forget cuts a
    /// longer one to its [`horizon`](crate::Store::horizon).
    pub fn ttl(self, ttl: Duration) -> Self {
        Self { ttl: Some(ttl), ..self }
    }

    /// How much earlier than the store the holder gives up. It must cover the difference in clock
    /// rates over one TTL. From TTL/100 to TTL/3; the default is TTL/10.
    pub fn margin(self, margin: Duration) -> Self {
        Self { margin: Some(margin), ..self }
    }

    /// How long before the deadline [`stopping`](crate::View::stopping) fires. At most TTL/2 less
    /// the margin, so that a healthy holder never gets there; the default is TTL/5, or that limit.
    pub fn grace(self, grace: Duration) -> Self {
        Self { grace: Some(grace), ..self }
    }

    /// How long the first try of a request may take. A retry gets three times as long, and no try
    /// gets less than twice what the store has lately taken. A renewal is repeated once half the
    /// time left has passed. From 1 ms to 1 h; the default is 2/15 of the TTL, within 2 s to 10 s.
    pub fn request_timeout(self, timeout: Duration) -> Self {
        Self { request_timeout: Some(timeout), ..self }
    }

    /// The label that others see in the status; the default is `host:pid`. It follows the rule for
    /// names. It proves nothing: two handles with one owner are still two contenders.
    pub fn owner(self, owner: impl AsRef<str>) -> Self {
        Self { owner: Some(owner.as_ref().into()), ..self }
    }

    /// Lets the handle hold the names that [belong to a recipe](crate::recipe). This is for the authors
    /// of recipes: such a handle does not exclude the holders of a semaphore or a shared lock.
    pub fn for_recipe(self) -> Self {
        Self { is_recipe: true, ..self }
    }

    /// These settings, and those of `defaults` where they have none.
    pub(crate) fn or(&self, defaults: &Self) -> Self {
        Self {
            ttl: self.ttl.or(defaults.ttl),
            margin: self.margin.or(defaults.margin),
            grace: self.grace.or(defaults.grace),
            request_timeout: self.request_timeout.or(defaults.request_timeout),
            owner: self.owner.clone().or_else(|| defaults.owner.clone()),
            is_recipe: self.is_recipe || defaults.is_recipe,
        }
    }

    pub(crate) fn checked_owner(&self) -> Result<Arc<str>, Error> {
        let Some(owner) = &self.owner else { return default_owner() };
        check_label("owner", owner).map(|()| owner.clone())
    }

    /// The settings for a store with this [`horizon`](crate::Store::horizon).
    pub(crate) fn checked_timing(&self, horizon: Option<Duration>) -> Result<Timing, Error> {
        let ttl =
            within("TTL", self.ttl.unwrap_or(Self::DEFAULT_TTL), Self::MIN_TTL, Self::MAX_TTL)?;
        let mut timing = self.timing(ttl);
        within("margin for this TTL", timing.margin, ttl / 100, ttl / 3)?;
        within("grace period for this TTL", timing.grace, Duration::ZERO, ttl / 2 - timing.margin)?;
        let (shortest, longest) = (Duration::from_millis(1), Duration::from_hours(1));
        within("request timeout", timing.request_timeout, shortest, longest)?;

        if let Some(ttl) = horizon.filter(|&horizon| horizon < ttl) {
            // Settings that suit the TTL that was asked for can be too long for this one.
            let margin = self.margin.map(|margin| margin.min(ttl / 3));
            timing = Self { margin, ..self.clone() }.timing(ttl);
            timing.grace = timing.grace.min(ttl / 2 - timing.margin);
        }
        Ok(timing)
    }

    /// Fills in the defaults.
    pub(crate) fn timing(&self, ttl: Duration) -> Timing {
        let margin = self.margin.unwrap_or(ttl / 10);
        let grace = self.grace.unwrap_or((ttl / 2).saturating_sub(margin).min(ttl / 5));
        let request_timeout = self.request_timeout.unwrap_or(
            (ttl * 2 / 15)
                .clamp(Self::DEFAULT_REQUEST_TIMEOUT, Self::LONGEST_DEFAULT_REQUEST_TIMEOUT),
        );
        Timing { ttl, margin, grace, request_timeout }
    }
}

/// `host:pid`. It is kept until the process forks, since a system call for each handle is costly.
fn default_owner() -> Result<Arc<str>, Error> {
    static KEPT: Mutex<Option<(forkguard::Guard, Arc<str>)>> = Mutex::new(None);
    let mut kept = KEPT.lock();
    kept.take_if(|(guard, _)| guard.detected_fork());
    if let Some((_, owner)) = &*kept {
        return Ok(owner.clone());
    }
    let owner = format!("{}:{}", gethostname::gethostname().to_string_lossy(), std::process::id());
    check_label("owner", &owner)?;
    Ok(kept.insert((forkguard::new(), owner.into())).1.clone())
}

fn within(what: &str, value: Duration, min: Duration, max: Duration) -> Result<Duration, Error> {
    if (min..=max).contains(&value) {
        return Ok(value);
    }
    let [value, min, max] = [value, min, max].map(format_duration);
    Err(Error::invalid(format!("the {what} must be from {min} to {max}, not {value}")))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_defaults_fit_every_ttl_and_margin() {
        for ttl in [Options::MIN_TTL, Options::DEFAULT_TTL, Options::MAX_TTL] {
            assert_eq!(Options::new().ttl(ttl).checked_timing(None).unwrap().margin, ttl / 10);
            assert!(Options::new().ttl(ttl).margin(ttl / 3).checked_timing(None).is_ok());
        }
    }

    #[test]
    fn a_horizon_shortens_only_what_is_too_long_for_it() {
        let seconds = Duration::from_secs;
        let timing = |options: Options| {
            let timing = options.checked_timing(Some(seconds(15))).unwrap();
            [timing.ttl, timing.margin, timing.grace].map(|d| d.as_secs_f64())
        };
        let long = || Options::new().ttl(seconds(600));
        assert_eq!(timing(Options::new().ttl(seconds(10))), [10.0, 1.0, 2.0]);
        assert_eq!(timing(long()), [15.0, 1.5, 3.0]);
        assert_eq!(timing(long().grace(seconds(4))), [15.0, 1.5, 4.0]);
        assert_eq!(timing(long().margin(seconds(60)).grace(seconds(60))), [15.0, 5.0, 2.5]);
    }

    #[test]
    fn the_request_timeout_follows_the_ttl() {
        let timeout = |ttl| {
            let timing = Options::new().ttl(Duration::from_secs(ttl)).checked_timing(None);
            timing.unwrap().request_timeout.as_secs()
        };
        assert_eq!([1, 15, 60, 3600].map(timeout), [2, 2, 8, 10]);
    }

    #[test]
    fn a_setting_out_of_range_is_named() {
        let options = Options::new;
        for (options, cause) in [
            (options().ttl(Duration::from_millis(99)), "TTL must be from 100ms to 1day, not 99ms"),
            (options().ttl(Duration::MAX), "TTL must be"),
            (options().margin(Duration::ZERO), "margin"),
            (options().grace(Duration::from_secs(7)), "to 6s, not 7s"),
            (options().request_timeout(Duration::ZERO), "request timeout"),
        ] {
            let error = options.checked_timing(None).unwrap_err().to_string();
            assert!(error.contains(cause), "{error}");
        }
        assert!(options().owner("a\n").checked_owner().is_err());
    }
}
