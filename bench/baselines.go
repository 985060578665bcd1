//go:build linux

package main

import (
	"cmp"
	"context"
	"maps"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"strconv"
	"strings"
	"time"

	"golang.org/x/sync/errgroup"
)

// A baseline is what a case is measured against.
type baseline string

const (
	cpOutput baseline = "cp of the output"
	cpSource baseline = "cp of the source"
	bareCopy baseline = "loop into 8 files"
	bareRead baseline = "read loop" // which uploads too, if the device is a GPU
	// withoutFlag is the case's command less its last word.
	withoutFlag baseline = "without the flag"
)

// On an H100, chunks of 2 MiB go up faster than those of 1 or 4.
const uploadLoop = "-chunk 2097152 upload"

func (w *workspace) runBaseline(ctx context.Context, r *result) (sample, error) {
	switch r.baseline {
	case cpOutput:
		return w.runCp(ctx, referenceDir)
	case cpSource:
		return w.runCp(ctx, sourceDir)
	case bareCopy:
		return w.runLoop(ctx, "copy", sourceDir, outputDir)
	case bareRead:
		if w.device == "cuda" {
			return w.runLoop(ctx, uploadLoop, sourceDir, pairDir)
		}
		return w.runLoop(ctx, "read", sourceDir, pairDir)
	default:
		return observeReads(w.write(ctx, r.command[:strings.LastIndex(r.command, " ")], sourceDir, outputDir))
	}
}

// runCp copies with a cp a core, the largest files first.
func (w *workspace) runCp(ctx context.Context, dir string) (sample, error) {
	files, err := listFiles(w.path(dir))
	if err != nil {
		return sample{}, err
	}
	paths := slices.SortedFunc(maps.Keys(files), func(a, b string) int { return cmp.Compare(files[b], files[a]) })
	for _, path := range paths {
		if err := os.MkdirAll(filepath.Dir(w.path(outputDir, path)), 0o777); err != nil {
			return sample{}, err
		}
	}
	var flags string
	if w.disk {
		flags = "--reflink=never" // XFS and Btrfs would share the blocks and write nothing.
	}
	var group errgroup.Group
	group.SetLimit(runtime.GOMAXPROCS(0))
	start := time.Now()
	for _, path := range paths {
		group.Go(func() error {
			_, err := output(w.command(ctx, "cp", flags, filepath.Join(dir, path), filepath.Join(outputDir, path)))
			return err
		})
	}
	err = cmp.Or(group.Wait(), w.syncOutput())
	return sample{time: time.Since(start)}, err
}

func (w *workspace) runLoop(ctx context.Context, loop string, dirs ...string) (sample, error) {
	self, err := os.Executable()
	if err != nil {
		return sample{}, err
	}
	start := time.Now()
	text, err := output(w.command(ctx, self, loopCommand+" "+loop, dirs...))
	if err = cmp.Or(err, w.syncOutput()); err != nil {
		return sample{}, err
	}
	s := sample{time: time.Since(start)}
	s.loopSeconds, err = strconv.ParseFloat(strings.TrimSpace(string(text)), 64)
	return s, err
}

func (w *workspace) runPeer(ctx context.Context, r *result) (sample, error) {
	start := time.Now()
	peak, err := observeMemory(w.command(ctx, w.python, "peers/"+r.script, r.paths()...))
	err = cmp.Or(err, w.syncOutput())
	return sample{time: time.Since(start), peak: peak}, err
}
