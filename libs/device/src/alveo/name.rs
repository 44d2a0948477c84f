//! The resource names of AMD's device plugin.

use gatefold_model::resource;
use sha2::{Digest, Sha256};

pub const COMMON_U30: &str = "amd.com/ama_u30";
/// What Kubernetes' 63 characters leave beside the hash and the longest timestamp.
const MAX_STEM: usize = 32;

/// Whether sysfs gave a name, and not noise.
pub fn is_shell(text: &str) -> bool {
    text.chars().any(|c| c.is_ascii_alphanumeric())
        && !text.chars().any(|c| c.is_control() || c == char::REPLACEMENT_CHARACTER)
}

pub fn is_u30(shell: &str) -> bool {
    shell.contains("xilinx_u30")
}

/// A name that Kubernetes would refuse is cleaned up, and gets a hash so that no two shells come to share one.
pub fn resource(shell: &str, timestamp: u64) -> String {
    let plain = format!("amd.com/{shell}-{timestamp}");
    if resource::check(&plain).is_ok() {
        return plain;
    }
    let cleaned = shell.chars().map(|c| if c.is_ascii_alphanumeric() || "-.".contains(c) { c } else { '_' });
    let stem: String = cleaned.skip_while(|c| !c.is_ascii_alphanumeric()).take(MAX_STEM).collect();
    format!("amd.com/{stem}-{}-{timestamp}", hex::encode(&Sha256::digest(shell)[..4]))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_valid_name_is_kept_and_any_other_is_made_valid_and_stays_distinct() {
        assert_eq!(resource("xilinx_u200_xdma_201830_2", 1561465320), "amd.com/xilinx_u200_xdma_201830_2-1561465320");
        assert_eq!(resource("xilinx:u200:xdma:1.0", 0), "amd.com/xilinx_u200_xdma_1.0-e98afbbf-0");
        let long = "x".repeat(70);
        let shells = ["a_b", "a b", "a:b", "a/b", "_a_b", "é1", &long, &format!("{long}y")];
        let names = std::collections::BTreeSet::from(shells.map(|shell| resource(shell, u64::MAX)));
        assert_eq!(names.len(), shells.len());
        names.iter().for_each(|name| resource::check(name).unwrap());
    }
}
