package run

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"sync"

	"github.com/moeckpt/moeckpt/internal/cores"
	"github.com/moeckpt/moeckpt/internal/manifest"
	"github.com/moeckpt/moeckpt/internal/store"
)

// checkSpan is how much of a file one goroutine takes, so that a few huge files keep all cores busy.
const checkSpan = 64 << 20

// Checked is the outcome of comparing a directory with its moeckpt.json.
type Checked struct {
	Files    int       `json:"files"`
	Bytes    int64     `json:"bytes"`
	Problems []Problem `json:"problems"`
	// Unlisted names the files that were added since. They are no fault.
	Unlisted []string `json:"unlisted,omitempty"`
}

// Problem is a file that is not as it was written.
type Problem struct {
	Path    string `json:"path"`
	Problem string `json:"problem"`
}

// Check reads every file of an output and compares it with the size and checksum in moeckpt.json.
// progress may be nil.
func Check(ctx context.Context, dir string, progress func(done, total int64)) (*Checked, error) {
	if _, err := store.Stat(dir); err != nil {
		return nil, err
	}
	m, err := manifest.Read(dir)
	if err != nil {
		return nil, err
	}
	if m == nil {
		return nil, fmt.Errorf("%s has no %s; only an output of moeckpt has checksums to check", dir, manifest.Name)
	}
	readers := cores.Count()
	if store.IsRemote(dir) {
		readers = store.InFlight
	}
	result, err := compareFiles(ctx, dir, m.Files, readers, progress)
	if err != nil {
		return nil, err
	}
	result.Unlisted, err = unlistedFiles(dir, m)
	return result, err
}

// compareFiles reads the listed files of a directory, and reports those that are not as listed.
func compareFiles(ctx context.Context, dir string, listed []manifest.File, workers int, progress func(done, total int64)) (*Checked, error) {
	pool := store.NewPool()
	defer pool.Close()
	result := &Checked{Files: len(listed), Problems: []Problem{}}
	problems, spans := make([]string, len(listed)), []fileSpan(nil)
	_ = forEach(ctx, workers, listed, func(want manifest.File) error { // The loop below reports any error.
		_, err := pool.Open(store.Join(dir, want.Path))
		return err
	})
	for i, want := range listed {
		file, err := pool.Open(store.Join(dir, want.Path))
		switch {
		case errors.Is(err, fs.ErrNotExist):
			problems[i] = "missing"
		case err != nil:
			return nil, err
		case file.Size() != want.Size:
			problems[i] = fmt.Sprintf("%d bytes, want %d", file.Size(), want.Size)
		default:
			result.Bytes += want.Size
			for at := int64(0); at < want.Size; at += checkSpan {
				spans = append(spans, fileSpan{i, file, extent{at, min(at+checkSpan, want.Size)}})
			}
		}
	}

	if progress != nil {
		progress(0, result.Bytes)
	}
	var mu sync.Mutex
	var done int64
	crcs := make([]uint32, len(listed))
	err := forEach(ctx, workers, spans, func(s fileSpan) error {
		crc, err := checksumOf(ctx, s.file, s.extent)
		mu.Lock()
		defer mu.Unlock()
		crcs[s.index] ^= shift(crc, s.file.Size()-s.end)
		if done += s.end - s.start; progress != nil {
			progress(done, result.Bytes)
		}
		return err
	})
	if err != nil {
		return nil, err
	}
	for i, want := range listed {
		if problems[i] == "" && crcs[i] != uint32(want.CRC32) {
			problems[i] = fmt.Sprintf("CRC-32 %08x, want %08x", crcs[i], uint32(want.CRC32))
		}
		if problems[i] != "" {
			result.Problems = append(result.Problems, Problem{want.Path, problems[i]})
		}
	}
	return result, nil
}

type fileSpan struct {
	index int
	file  *store.File
	extent
}

// unlistedFiles names the files below a directory that its manifest does not.
func unlistedFiles(dir string, m *manifest.Manifest) (unlisted []string, err error) {
	listed := map[string]bool{manifest.Name: true}
	for _, file := range m.Files {
		listed[file.Path] = true
	}
	err = store.Walk(dir, func(name string, entry fs.DirEntry) error {
		if store.Bystander(name) && entry.IsDir() {
			return fs.SkipDir
		} else if !entry.IsDir() && !listed[name] {
			unlisted = append(unlisted, name)
		}
		return nil
	})
	return unlisted, err
}
