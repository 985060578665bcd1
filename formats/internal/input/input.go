// Package input owns what every container does with a file before parsing it: reading an exact
// range, and recognising the files that people have by accident in place of a checkpoint.
package input

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"unicode"

	"github.com/moeckpt/moeckpt/internal/sniff"
	"github.com/moeckpt/moeckpt/tensor"
)

// ReadAt fills data from an offset.
func ReadAt(f tensor.File, data []byte, offset int64) error {
	n, err := f.ReadAt(data, offset)
	switch {
	case n == len(data):
		return nil
	case err == nil || errors.Is(err, io.EOF):
		return CutShort(offset+int64(n), offset+int64(len(data)))
	default:
		return err
	}
}

// CutShort is the error for a file that ends before its header says it does.
func CutShort(has, needs int64) error {
	return fmt.Errorf("cut short: has %d bytes, header needs %d; copy or download it again", has, needs)
}

// Format names a container the way that messages do.
type Format string

// The containers.
const (
	Safetensors Format = "a safetensors file"
	TorchZip    Format = "a torch.save zip"
	Pickle      Format = "a pickle"
)

// Explain names the file in an error from parsing it as want. If the file's first bytes show that
// it is something else altogether, that replaces the parser's complaint.
func Explain(f tensor.File, want Format, err error) error {
	head := make([]byte, min(f.Size(), 64))
	if ReadAt(f, head, 0) == nil {
		if err := sniff.FailedDownload(head, string(want)); err != nil {
			return fmt.Errorf("%s: %w", f.Name(), err)
		}
		if found, advice := identify(head); found != "" && found != want {
			return fmt.Errorf("%s: is %s, not %s; %s", f.Name(), found, want, advice)
		}
	}
	return fmt.Errorf("%s: %w", f.Name(), err)
}

// legacyMagic is the pickled number that opens a torch.save file from before the zip container.
const legacyMagic = "\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19"

func identify(head []byte) (found Format, advice string) {
	const again, rename = "copy or download it again", "check the file's name"
	text := bytes.TrimLeft(head, "\ufeff \t\r\n")
	starts := func(data []byte, prefix string) bool { return bytes.HasPrefix(data, []byte(prefix)) }
	switch {
	case len(head) == 0:
		return "an empty file", again
	case starts(head, "GGUF"):
		return "a GGUF file", "use the model's original checkpoint"
	case starts(head, "\x1f\x8b\x08"), starts(head, "\x28\xb5\x2f\xfd"):
		return "a compressed archive", "unpack it first"
	case head[0] == 0x80 && bytes.Contains(head, []byte(legacyMagic)):
		return "a legacy torch file (the format before PyTorch 1.6)", "load it and save it again with a current PyTorch"
	case starts(head, "PK\x03\x04"):
		return TorchZip, rename
	case len(head) > 9 && starts(head[4:], "\x00\x00\x00\x00{\""):
		return Safetensors, rename
	case len(head) >= 8 && len(bytes.Trim(head, "\x00")) == 0:
		return "a file that starts with zeros", "it was never completely written: " + again
	case len(head) >= 8 && !bytes.ContainsFunc(text, isBinary):
		line := bytes.Join(bytes.Fields(head), []byte(" "))
		return Format(fmt.Sprintf("text that begins %q", line)), "name the model's directory or, if this is a server's answer, download the file again"
	}
	return "", ""
}

func isBinary(r rune) bool {
	return r > unicode.MaxASCII || unicode.IsControl(r) && !unicode.IsSpace(r)
}
