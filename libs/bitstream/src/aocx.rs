//! AOCX, an OpenCL image: an ELF file that holds another, which holds a gzipped GBS.

use std::io::Read;

use flate2::bufread::MultiGzDecoder;
use gatefold_model::{excerpt, id::AfuId};
use object::{Object, ObjectSection};

use crate::{MAX_DECOMPRESSED_BYTES, ParseError, gbs};

pub(crate) const MAGIC: &[u8] = b"\x7fELF";

/// What an AOCX says about itself.
#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize)]
pub struct OpenCl {
    pub hash: Option<AfuId>,
    pub board: Option<String>,
    pub target: Option<String>,
    pub version: Option<String>,
}

/// Returns the description and the GBS.
pub(crate) fn unpack(file: &[u8]) -> Result<(OpenCl, Vec<u8>), ParseError> {
    let outer = Elf::parse(file, "the file")?;
    let inner = Elf::parse(outer.required(".acl.fpga.bin")?, "section .acl.fpga.bin")?;
    let hash = outer.text(".acl.rand_hash")?.map(|hash| hash.parse()).transpose();
    let opencl = OpenCl {
        hash: hash.map_err(|error| ParseError::Aocx(format!("section .acl.rand_hash: {error}")))?,
        board: outer.text(".acl.board")?,
        target: outer.text(".acl.target")?,
        version: outer.text(".acl.version")?,
    };
    Ok((opencl, expand(inner.required(".acl.gbs.gz")?, MAX_DECOMPRESSED_BYTES)?))
}

fn expand(gzip: &[u8], limit: u64) -> Result<Vec<u8>, ParseError> {
    let damaged = |error| ParseError::Aocx(format!("cannot decompress section .acl.gbs.gz: {error}"));
    let mut decoder = MultiGzDecoder::new(gzip).take(limit + 1);
    let mut gbs = Vec::new();
    decoder.by_ref().take(gbs::HEADER_BYTES as u64).read_to_end(&mut gbs).map_err(damaged)?;
    gbs::metadata_length(&gbs).map_err(|error| ParseError::Embedded(error.into()))?;

    // gzip ends with the expanded size. It can lie, so it serves only to refuse without spending memory.
    if gzip.last_chunk().is_some_and(|size| u64::from(u32::from_le_bytes(*size)) > limit) {
        // The end of a cut stream reads as a huge size too, and deserves its own message.
        std::io::copy(&mut decoder, &mut std::io::sink()).map_err(damaged)?;
        return Err(ParseError::ExpandsTooFar);
    }
    decoder.read_to_end(&mut gbs).map_err(damaged)?;
    if gbs.len() as u64 > limit { Err(ParseError::ExpandsTooFar) } else { Ok(gbs) }
}

struct Elf<'a> {
    file: object::File<'a>,
    place: &'static str,
}

impl<'a> Elf<'a> {
    fn parse(bytes: &'a [u8], place: &'static str) -> Result<Self, ParseError> {
        match object::File::parse(bytes) {
            Ok(file) => Ok(Self { file, place }),
            Err(error) => Err(ParseError::Aocx(format!("{place} is truncated or not ELF: {error}"))),
        }
    }

    fn section(&self, name: &str) -> Result<Option<&'a [u8]>, ParseError> {
        let data = self.file.section_by_name(name).map(|section| section.data()).transpose();
        data.map_err(|error| ParseError::Aocx(format!("section {name} is truncated: {error}")))
    }

    fn required(&self, name: &str) -> Result<&'a [u8], ParseError> {
        self.section(name)?.ok_or_else(|| ParseError::Aocx(format!("{} has no section {name}", self.place)))
    }

    fn text(&self, name: &str) -> Result<Option<String>, ParseError> {
        const MAX_BYTES: usize = 1024;
        let bytes = self.section(name)?.unwrap_or_default();
        let text = String::from_utf8_lossy(&bytes[..bytes.len().min(MAX_BYTES)]);
        let text = text.trim_matches(|c: char| c == '\0' || c.is_whitespace());
        Ok((!text.is_empty()).then(|| excerpt(text)))
    }
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, prelude::*};

    use super::*;
    use crate::{Bitstream, Format, samples};

    #[test]
    fn an_image_is_known_by_its_hash_and_loads_as_its_afu() {
        let bitstream = Bitstream::parse(samples::aocx(&samples::gbs(b"kernel"))).unwrap();
        assert_eq!(bitstream.format(), Format::Aocx);
        assert_eq!((bitstream.id().as_str(), bitstream.afu().as_str()), (samples::HASH, samples::AFU));
        let opencl = bitstream.opencl().unwrap();
        assert_eq!((opencl.board.as_deref(), opencl.target.as_deref()), (Some("pac_a10"), None));
    }

    #[test]
    fn the_missing_or_wrong_part_is_named() {
        let error = |file: Vec<u8>| Bitstream::parse(file).unwrap_err().to_string();
        assert_eq!(error(samples::elf(&[])), "invalid AOCX: the file has no section .acl.fpga.bin");
        assert_eq!(
            error(samples::elf(&[(".acl.fpga.bin", &samples::elf(&[]))])),
            "invalid AOCX: section .acl.fpga.bin has no section .acl.gbs.gz"
        );
        assert_eq!(error(samples::aocx(b"")), "in the AOCX's section .acl.gbs.gz: the file is empty");
    }

    #[test]
    fn expansion_stops_at_the_limit_whatever_size_the_stream_claims() {
        let gbs = samples::gbs(&[0; 100_000]);
        let honest = samples::gzip(&gbs);
        let understated = [honest.clone(), samples::gzip(b"x")].concat();
        assert_eq!(expand(&honest, gbs.len() as u64).unwrap(), gbs);
        for gzip in [honest, understated] {
            assert_eq!(expand(&gzip, gbs.len() as u64 - 1), Err(ParseError::ExpandsTooFar));
        }
    }

    #[test]
    fn a_cut_stream_is_not_mistaken_for_a_large_one() {
        let gzip = samples::gzip(&samples::gbs(b"kernel"));
        for length in 1..gzip.len() {
            let error = expand(&gzip[..length], 10_000).unwrap_err().to_string();
            assert!(error.contains("cannot decompress"), "{length}: {error}");
        }
    }

    proptest! {
        #![proptest_config(samples::seeded())]

        #[test]
        fn the_payload_comes_back_as_written(payload in vec(any::<u8>(), 1..2000)) {
            let bitstream = Bitstream::parse(samples::aocx(&samples::gbs(&payload))).unwrap();
            prop_assert_eq!(bitstream.payload(), payload);
        }

        #[test]
        fn damage_never_alters_the_payload(file in samples::damaged(samples::aocx(&samples::gbs(b"kernel")))) {
            if let Ok(bitstream) = Bitstream::parse(file) {
                prop_assert_eq!(bitstream.payload(), b"kernel");
            }
        }
    }
}
