//go:build linux

package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"math/rand/v2"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/moeckpt/moeckpt/internal/units"
)

// A result holds every run of one case.
type result struct {
	benchCase
	// output is what a conversion is to write.
	output fileSizes
	// size is what the rates are of: both sides of a verification, and else what the baseline moves.
	size, needed     int64
	ours, base, peer []sample
	// variants has the runs of each -try.
	variants [][]sample
}

type contestant struct {
	samples *[]sample
	run     func(context.Context, *result) (sample, error)
}

// measure runs the contestants of a case in turn, so that a change in the machine's load meets them all.
func (w *workspace) measure(ctx context.Context, c benchCase) (*result, error) {
	r, err := w.setUp(ctx, c)
	if err != nil {
		return nil, err
	}
	defer w.remove(outputDir, outputDir+".partial", referenceDir) //nolint:errcheck // the next case fails if they stay
	contestants, repeats := w.contestants(r), w.repeats
	if len(contestants) == 1 && !c.dryRun() {
		repeats = 1 // Only its memory is of interest.
	}
	for range repeats {
		for _, next := range contestants {
			s, err := w.runOnce(ctx, next, r)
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

func (w *workspace) runOnce(ctx context.Context, c contestant, r *result) (sample, error) {
	if err := errors.Join(w.remove(outputDir), w.settle(sourceDir, pairDir, referenceDir)); err != nil {
		return sample{}, err
	}
	before := w.freeSpace()
	s, err := c.run(ctx, r)
	s.space = before - w.freeSpace()
	w.log(s.time)
	return s, err
}

// freeSpace waits under -disk until the figure stops rising, since XFS frees a removed file in the background.
func (w *workspace) freeSpace() int64 {
	for last := int64(-1); ; time.Sleep(200 * time.Millisecond) {
		var disk unix.Statfs_t
		_ = unix.Statfs(w.dir, &disk) // It has none, then.
		free := int64(disk.Bavail) * disk.Bsize
		if !w.disk || last >= 0 && free <= last {
			return free
		}
		last = free
	}
}

// setUp makes what a case reads, and returns its result without any runs.
func (w *workspace) setUp(ctx context.Context, c benchCase) (r *result, err error) {
	if err := w.prepare(ctx, c.input); err != nil {
		return nil, err
	}
	r = &result{benchCase: c, size: w.needed, needed: w.needed, variants: make([][]sample, len(w.variants))}
	if c.verifies() {
		r.size, err = w.preparePair(ctx)
		r.needed = r.size
		return r, err
	}
	if err := w.remove(pairDir); err != nil {
		return nil, err
	}
	if r.output, err = w.predict(ctx, c); c.baseline != cpSource && c.baseline != bareCopy {
		r.size = r.output.bytes()
	}
	return r, err
}

// contestants begins with moeckpt, whose first output a baseline may copy.
func (w *workspace) contestants(r *result) []contestant {
	all := []contestant{{&r.ours, w.runOurs}}
	if r.baseline != "" {
		all = append(all, contestant{&r.base, w.runBaseline})
	}
	if r.script != "" && w.python != "" {
		all = append(all, contestant{&r.peer, w.runPeer})
	}
	for i, v := range w.variants {
		all = append(all, contestant{&r.variants[i], func(ctx context.Context, r *result) (sample, error) {
			return observeReads(v.apply(w.commandOf(ctx, r.benchCase)))
		}})
	}
	return all
}

func (w *workspace) commandOf(ctx context.Context, c benchCase) *exec.Cmd {
	switch onDevice := c.command + " --device " + w.device; {
	case c.verifies() && w.small:
		return w.command(ctx, w.moeckpt, onDevice+" --tokens 8", c.paths()...)
	case c.verifies():
		return w.command(ctx, w.moeckpt, onDevice, c.paths()...)
	case strings.Contains(c.command, "--verify") && w.device == "cpu": // By default a GPU starts while the output is written.
		return w.write(ctx, onDevice, c.paths()...)
	}
	return w.write(ctx, c.command, c.paths()...)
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
	if err := json.Unmarshal(text, &plan); err != nil {
		return nil, err
	}
	files := fileSizes{}
	for _, file := range plan.Files {
		files[file.Path] = file.Size
	}
	room, free := files.bytes(), w.freeSpace()
	if c.baseline == cpOutput {
		room *= 2
	}
	if room > free && !c.dryRun() {
		return nil, fmt.Errorf("needs %s, and %s has %s free; choose another -dir", units.Bytes(room), filepath.Dir(w.dir), units.Bytes(free))
	}
	return files, nil
}

func (w *workspace) runOurs(ctx context.Context, r *result) (sample, error) {
	s, err := observeReads(w.commandOf(ctx, r.benchCase))
	if err != nil || r.dryRun() || r.verifies() || len(r.ours) > 0 {
		return s, err
	}
	written, err := listFiles(w.path(outputDir))
	if err != nil {
		return s, err
	}
	if !maps.Equal(written, r.output) {
		return s, fmt.Errorf("wrote %d bytes in %d files, but the dry run said %d in %d", written.bytes(), len(written), r.output.bytes(), len(r.output))
	}
	if r.baseline == cpOutput {
		err = os.Rename(w.path(outputDir), w.path(referenceDir))
	}
	return s, err
}

// syncOutput makes a rival's output as durable as ours.
func (w *workspace) syncOutput() error {
	return w.eachFileOnDisk(outputDir, (*os.File).Sync)
}

// settle empties the page cache of some directories' files. Unlike drop_caches, it needs no root.
func (w *workspace) settle(dirs ...string) (err error) {
	for _, dir := range dirs {
		err = errors.Join(err, w.eachFileOnDisk(dir, func(file *os.File) error {
			return errors.Join(file.Sync(), unix.Fadvise(int(file.Fd()), 0, 0, unix.FADV_DONTNEED))
		}))
	}
	return err
}

// eachFileOnDisk acts on a directory's open files, and does nothing without -disk.
func (w *workspace) eachFileOnDisk(dir string, act func(*os.File) error) error {
	if !w.disk {
		return nil
	}
	return w.eachFile(dir, func(path string) error {
		file, err := os.Open(path)
		if err != nil {
			return err
		}
		defer file.Close()
		return act(file)
	})
}
