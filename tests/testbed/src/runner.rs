//! Runs each suite in a sandbox of its own, and its tests in order.

use std::{
    collections::BTreeMap,
    env,
    panic::{AssertUnwindSafe, catch_unwind},
    sync::Arc,
    time::Instant,
};

use anyhow::{Context, Result, anyhow, ensure};
use libtest_mimic::{Arguments, Trial};
use parking_lot::Mutex;

use crate::{
    Testbed,
    sandbox::{self, Isolation, Outcome, Sandbox},
    suites::SUITES,
    testbed::{Setup, log_tails},
};

pub struct Suite {
    pub name: &'static str,
    pub setup: Setup,
    pub tests: &'static [Test],
}

pub struct Test {
    pub name: &'static str,
    pub body: fn(&Testbed) -> Result<()>,
}

/// Lists test functions under their own names, for [`Suite::tests`].
#[macro_export]
macro_rules! tests {
    ($($test:ident),+ $(,)?) => {
        &[$($crate::runner::Test { name: stringify!($test), body: $test }),+]
    };
}

#[derive(clap::Args)]
pub struct Options {
    /// Run only the tests whose `suite::name` contains one of these
    #[arg(value_name = "FILTER")]
    filters: Vec<String>,
    /// Print the tests' names, and run nothing
    #[arg(long)]
    list: bool,
    /// Succeed if no test matches
    #[arg(long)]
    allow_no_match: bool,
    /// The suite that this process runs, inside its sandbox
    #[arg(long, hide = true)]
    suite: Option<String>,
}

impl Suite {
    fn select(&self, filters: &[String]) -> Vec<(String, &'static Test)> {
        let named = self.tests.iter().map(|test| (format!("{}::{}", self.name, test.name), test));
        named.filter(|(name, _)| filters.is_empty() || filters.iter().any(|filter| name.contains(filter))).collect()
    }
}

/// Returns whether all went well.
pub fn run(options: &Options) -> Result<bool> {
    if let Some(name) = &options.suite {
        let suite = SUITES.iter().find(|suite| suite.name == name).context("there is no such suite")?;
        return run_suite(Sandbox::current().context("--suite is for use in a sandbox")?, suite, &options.filters);
    }
    let selected = SUITES.iter().map(|suite| (suite, suite.select(&options.filters)));
    let selected: Vec<_> = selected.filter(|(_, tests)| !tests.is_empty()).collect();
    ensure!(options.allow_no_match || !selected.is_empty(), "no end-to-end test matches {:?}", options.filters);
    if options.list {
        selected.iter().flat_map(|(_, tests)| tests).for_each(|(name, _)| println!("{name}"));
        return Ok(true);
    }

    let isolation = Isolation::detect();
    let (mut passed, mut failed, mut skipped) = (0, Vec::new(), 0);
    for (suite, tests) in selected {
        println!("Suite {}", suite.name);
        if let Err(reason) = suite.setup.check(isolation) {
            tests.iter().for_each(|(name, _)| println!("test {name} ... SKIPPED: {reason:#}"));
            skipped += tests.len();
            continue;
        }
        let filters = options.filters.iter().map(String::as_str);
        let args: Vec<_> = ["test", "--suite", suite.name, "--"].into_iter().chain(filters).collect();
        match sandbox::execute(isolation, &args)? {
            Outcome::Passed => passed += 1,
            Outcome::Failed => failed.push(suite.name),
            Outcome::Interrupted => return Ok(false),
        }
    }
    println!("End to end: {passed} suites passed, {} failed; {skipped} tests skipped", failed.len());
    ensure!(failed.is_empty(), "these suites failed: {}", failed.join(", "));
    ensure!(skipped == 0 || !in_ci(), "in CI, a skipped test is a failure");
    Ok(true)
}

/// Nothing may be left out in CI.
pub fn in_ci() -> bool {
    env::var("CI").is_ok_and(|value| value == "true" || value == "1")
}

fn run_suite(sandbox: Sandbox, suite: &Suite, filters: &[String]) -> Result<bool> {
    let (sandbox, start) = (Arc::new(sandbox), Instant::now());
    let bed = Testbed::start(sandbox.clone(), &suite.setup)
        .map_err(|error| anyhow!("cannot set up the suite: {error:#}\n{}", log_tails(&sandbox, &BTreeMap::new())))?;
    println!("set up in {:.1?}", start.elapsed());

    let bed = Arc::new(Mutex::new(bed));
    let trials = suite.select(filters).into_iter().map(|(name, test)| {
        let bed = bed.clone();
        Trial::test(name, move || {
            let mut bed = bed.lock();
            run_test(&mut bed, test).map_err(|error| format!("{error:#}\n{}", bed.diagnosis()).into())
        })
    });
    let arguments = Arguments { test_threads: Some(1), ..Arguments::default() };
    Ok(!libtest_mimic::run(&arguments, trials.collect()).has_failed())
}

fn run_test(bed: &mut Testbed, test: &Test) -> Result<()> {
    bed.begin_test()?;
    catch_unwind(AssertUnwindSafe(|| (test.body)(bed))).unwrap_or_else(|panic| {
        let message = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref::<&str>().copied());
        Err(anyhow!("{}", message.unwrap_or("the test panicked")))
    })
}
