//go:build linux

package main

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"math/rand/v2"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"time"

	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"

	"github.com/moeckpt/moeckpt/internal/units"
)

// A result holds every run of one case.
type result struct {
	benchCase
	output         fileSizes
	needed         int64
	ours, cp, peer []sample
}

// measure runs the contestants of a case in turn, so that a change in the machine's load meets them all.
func (w *workspace) measure(ctx context.Context, c benchCase) (*result, error) {
	if err := w.prepare(ctx, c.input); err != nil {
		return nil, err
	}
	defer w.remove(outputDir, outputDir+".partial", referenceDir) //nolint:errcheck // the next case fails if they stay
	r := &result{benchCase: c, needed: w.needed}
	var err error
	if r.output, err = w.predict(ctx, c); err != nil {
		return nil, err
	}
	type contestant struct {
		samples *[]sample
		run     func(context.Context, *result) (sample, error)
		reads   string
	}
	contestants := []contestant{{&r.ours, w.runOurs, sourceDir}}
	if c.target > 0 {
		contestants = append(contestants, contestant{&r.cp, w.runCp, c.copied()})
	}
	if c.script != "" && w.python != "" {
		contestants = append(contestants, contestant{&r.peer, w.runPeer, sourceDir})
	}
	repeats := w.repeats
	if c.target == 0 && !c.dryRun() {
		repeats = 1 // Only its memory is of interest.
	}
	for range repeats {
		for _, next := range contestants {
			if err := errors.Join(w.remove(outputDir), w.settle(next.reads)); err != nil {
				return nil, err
			}
			s, err := next.run(ctx, r)
			if err != nil {
				return nil, err
			}
			*next.samples = append(*next.samples, s)
		}
		// A virtual machine gives free memory back on a timer, and a fixed order can fall in step with that.
		rand.Shuffle(len(contestants), func(i, j int) { contestants[i], contestants[j] = contestants[j], contestants[i] })
	}
	return r, nil
}

// predict returns the files that a dry run promises, provided that there is room for them.
func (w *workspace) predict(ctx context.Context, c benchCase) (fileSizes, error) {
	text, err := output(w.write(ctx, c.command+" --dry-run --json", sourceDir, outputDir))
	if err != nil {
		return nil, err
	}
	var plan struct {
		Files []struct {
			Path string
			Size int64
		}
	}
	var disk unix.Statfs_t
	if err := errors.Join(json.Unmarshal(text, &plan), unix.Statfs(w.dir, &disk)); err != nil {
		return nil, err
	}
	files := fileSizes{}
	for _, file := range plan.Files {
		files[file.Path] = file.Size
	}
	room, free := files.bytes(), int64(disk.Bavail)*disk.Bsize
	if c.target > 0 {
		room *= 2
	}
	if room > free && !c.dryRun() {
		return nil, fmt.Errorf("needs %s, and %s has %s free; choose another -dir", units.Bytes(room), filepath.Dir(w.dir), units.Bytes(free))
	}
	return files, nil
}

func (w *workspace) runOurs(ctx context.Context, r *result) (sample, error) {
	s, err := observeReads(w.write(ctx, r.command, sourceDir, outputDir))
	if err != nil || r.dryRun() || len(r.ours) > 0 {
		return s, err
	}
	written, err := listFiles(w.path(outputDir))
	if err != nil {
		return s, err
	}
	if !maps.Equal(written, r.output) {
		return s, fmt.Errorf("wrote %d bytes in %d files, but the dry run said %d in %d", written.bytes(), len(written), r.output.bytes(), len(r.output))
	}
	return s, os.Rename(w.path(outputDir), w.path(referenceDir))
}

// copied names the directory that cp copies.
func (c benchCase) copied() string {
	if c.input.fsdpRanks > 0 || c.input.adapterRank > 0 {
		return sourceDir
	}
	return referenceDir
}

// runCp copies with a cp a core, the largest files first.
func (w *workspace) runCp(ctx context.Context, r *result) (sample, error) {
	files, err := listFiles(w.path(r.copied()))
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
			_, err := output(w.command(ctx, "cp", flags, filepath.Join(r.copied(), path), filepath.Join(outputDir, path)))
			return err
		})
	}
	err = cmp.Or(group.Wait(), w.syncOutput())
	return sample{time: time.Since(start)}, err
}

func (w *workspace) runPeer(ctx context.Context, r *result) (sample, error) {
	start := time.Now()
	peak, err := observeMemory(w.command(ctx, w.python, "peers/"+r.script, sourceDir, outputDir))
	err = cmp.Or(err, w.syncOutput())
	return sample{time: time.Since(start), peak: peak}, err
}

// syncOutput makes a rival's output as durable as ours.
func (w *workspace) syncOutput() error {
	return w.eachFileOnDisk(outputDir, (*os.File).Sync)
}

// settle empties the page cache of a directory's files. Unlike drop_caches, it needs no root.
func (w *workspace) settle(dir string) error {
	return w.eachFileOnDisk(dir, func(file *os.File) error {
		return errors.Join(file.Sync(), unix.Fadvise(int(file.Fd()), 0, 0, unix.FADV_DONTNEED))
	})
}

// eachFileOnDisk acts on a directory's files in parallel, and does nothing without -disk.
func (w *workspace) eachFileOnDisk(dir string, act func(*os.File) error) error {
	if !w.disk {
		return nil
	}
	files, err := listFiles(w.path(dir))
	var group errgroup.Group
	group.SetLimit(64)
	for path := range files {
		group.Go(func() error {
			file, err := os.Open(w.path(dir, path))
			if err != nil {
				return err
			}
			defer file.Close()
			return act(file)
		})
	}
	return errors.Join(err, group.Wait())
}
