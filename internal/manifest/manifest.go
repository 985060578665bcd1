// Package manifest owns moeckpt.json, which keeps what an output's own format cannot say, and the
// checksums of its files. It is never needed to read a foreign checkpoint.
package manifest

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"path/filepath"
	"strconv"

	"github.com/moeckpt/moeckpt/internal/store"
)

// Name is the manifest's file name.
const Name = "moeckpt.json"

// Version is the format that is written, and the newest that is read.
const Version = 1

// The limits lie far above the 10 MB and 150,000 values of a checkpoint with 50,000 files.
const (
	maxSize   = 64 << 20
	maxValues = 1 << 20
)

// checkLimits counts values by their commas, which takes no memory.
func checkLimits(data []byte) error {
	if len(data) > maxSize || bytes.Count(data, []byte(",")) > maxValues {
		return fmt.Errorf("is past the limit of %d bytes or that of %d values, three to a file", maxSize, maxValues)
	}
	return nil
}

// Manifest is the contents of moeckpt.json. Paths are relative and use slashes.
type Manifest struct {
	Version int    `json:"format_version"`
	Layout  string `json:"layout"`
	// Grid and Dialect are as written, for people to read. The checkpoint's own files have the last word.
	Grid    json.RawMessage `json:"grid,omitempty"`
	Dialect json.RawMessage `json:"dialect,omitempty"`
	// Rules is the text of the rule file, if the layout is one.
	Rules string `json:"rules,omitempty"`
	// Note is the layout's own.
	Note json.RawMessage `json:"note,omitempty"`
	// Config, Carried and Assets are where the Hugging Face config, the tensors that the layout has
	// no place for, and the tokenizer and its like wait for an export.
	Config  string `json:"config,omitempty"`
	Carried string `json:"carried,omitempty"`
	Assets  string `json:"assets,omitempty"`
	// PaddedVocab is the vocab_size of a Hugging Face output if that counts padding rows too.
	PaddedVocab int `json:"padded_vocab,omitempty"`
	// AbsentCopies names the MTP layers' copies of the embedding and the head that the Hugging Face
	// source did not store, so that an export leaves them out too.
	AbsentCopies []string `json:"absent_copies,omitempty"`
	// StackedMTP is model.Model's, kept for the same reason.
	StackedMTP bool `json:"stacked_mtp,omitempty"`
	// Marker is the file by which the framework recognises the checkpoint.
	Marker string `json:"marker,omitempty"`
	Files  []File `json:"files"`
}

// File records one file of the output.
type File struct {
	Path  string   `json:"path"`
	Size  int64    `json:"size"`
	CRC32 Checksum `json:"crc32"`
}

// Checksum is the CRC-32 (IEEE) of a whole file. It is written as eight hex digits, so the
// manifest's size is known before the checksums are.
type Checksum uint32

// MarshalText implements encoding.TextMarshaler.
func (c Checksum) MarshalText() ([]byte, error) { return fmt.Appendf(nil, "%08x", uint32(c)), nil }

// UnmarshalText implements encoding.TextUnmarshaler.
func (c *Checksum) UnmarshalText(text []byte) error {
	value, err := strconv.ParseUint(string(text), 16, 32)
	*c = Checksum(value)
	return err
}

// Read returns the manifest of a directory, or nil if it has none.
func Read(dir string) (*Manifest, error) {
	if info, err := store.Stat(dir); err == nil && !info.IsDir() {
		return nil, nil
	}
	path := store.Join(dir, Name)
	if info, err := store.Stat(path); errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	} else if err == nil && (!info.Mode().IsRegular() || info.Size() > maxSize) {
		return nil, fmt.Errorf("%s: not a regular file of at most %d bytes", path, maxSize)
	}
	data, err := store.ReadFile(path, maxSize)
	if err != nil {
		return nil, err
	}
	m, err := Parse(data)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", path, err)
	}
	return m, nil
}

// Parse decodes a manifest and checks that its paths stay inside its directory.
func Parse(data []byte) (*Manifest, error) {
	if err := checkLimits(data); err != nil {
		return nil, err
	}
	data = bytes.TrimPrefix(data, []byte("\ufeff"))
	var head struct {
		Version int `json:"format_version"`
	}
	if err := json.Unmarshal(data, &head); err != nil {
		return nil, err
	}
	if head.Version < 1 || head.Version > Version {
		return nil, fmt.Errorf("format_version %d; this moeckpt reads version %d", head.Version, Version)
	}
	var m Manifest
	if err := json.Unmarshal(data, &m); err != nil {
		return nil, err
	}
	for _, path := range []string{m.Config, m.Carried, m.Assets, m.Marker} {
		if path != "" && !filepath.IsLocal(path) {
			return nil, fmt.Errorf("the path %q leads outside the checkpoint", path)
		}
	}
	return &m, nil
}

// UnmarshalJSON refuses a bad entry as it is met, so that a hostile list takes no memory.
func (f *File) UnmarshalJSON(data []byte) error {
	type plain File
	if err := json.Unmarshal(data, (*plain)(f)); err != nil {
		return err
	}
	if !filepath.IsLocal(f.Path) {
		return fmt.Errorf("the path %q leads outside the checkpoint", f.Path)
	}
	return nil
}

// Encode returns the manifest as a file of the current version.
func (m Manifest) Encode() ([]byte, error) {
	m.Version = Version
	data, err := json.MarshalIndent(m, "", "  ")
	if err != nil {
		return nil, err
	}
	data = append(data, '\n')
	if err := checkLimits(data); err != nil {
		return nil, fmt.Errorf("the output's %s %w; write fewer files", Name, err)
	}
	return data, nil
}
