//! Assigns a container's functions to its ports.

use crate::mapping::Grant;

/// One grant for each of `ports`, in their order, such that as few as possible need a load.
///
/// `holds` says whether a port already has a grant's bitstream. `None` if the counts differ.
pub fn assign<P>(ports: &[P], grants: &[Grant], holds: impl Fn(&P, &Grant) -> bool) -> Option<Vec<Grant>> {
    if ports.len() != grants.len() {
        return None;
    }
    // A port holds one bitstream, so a match never takes a grant that a better choice would have needed.
    let mut unassigned = grants.to_vec();
    let mut take_match =
        |port| unassigned.iter().position(|grant| holds(port, grant)).map(|index| unassigned.remove(index));
    let matches: Vec<_> = ports.iter().map(&mut take_match).collect();
    let mut unassigned = unassigned.into_iter();
    matches.into_iter().map(|matched| matched.or_else(|| unassigned.next())).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::samples::*;

    #[test]
    fn a_port_keeps_the_function_that_it_holds() {
        let holds = |port: &&str, grant: &Grant| *port == grant.afu.as_str();
        let assigned = assign(&["", NLB0, NLB0], &[grant(NLB0), grant(NLB3), grant(NLB3)], holds);
        assert_eq!(assigned.unwrap(), [grant(NLB3), grant(NLB0), grant(NLB3)]);
        assert_eq!(assign(&[NLB0], &[], holds), None);
    }
}
