package run

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/moeckpt/moeckpt/internal/manifest"
	"github.com/moeckpt/moeckpt/internal/units"
)

// The staging directory is DST.partial or, if DST exists (it may be a mount point), DST/.moeckpt.partial.
const (
	besideSuffix = ".partial"
	insideName   = ".moeckpt.partial"
)

// What the staging holds, besides part-I.json and part-I.lock. The output grows one level down,
// so that the staging itself never looks like a checkpoint.
const (
	dataName        = "data"
	identityName    = "run.json"
	setupLockName   = "setup.lock"
	publishLockName = "publish.lock"
	// These two exist only while an output is moved into an existing DST.
	oldName     = "old"
	clearedName = "cleared"
)

type staging struct {
	disk     disk
	dst, dir string
}

func stagingFor(d disk, dst string) staging {
	beside := staging{d, dst, dst + besideSuffix}
	// A script's mkdir -p between two parts, or before a resumption, must not begin a second staging.
	begun := beside.publishing() || isStaging(beside.dir) && len(entryNames(dst)) == 0
	if !exists(dst) || begun && sameFileSystem(dst, beside.dir) {
		return beside
	}
	return staging{d, dst, filepath.Join(dst, insideName)}
}

// Territory lists the directories whose contents a run for dst may replace.
func Territory(dst string) []string {
	dst = filepath.Clean(dst)
	return []string{dst, dst + besideSuffix}
}

func (s staging) path(name string) string { return filepath.Join(s.dir, name) }

func (s staging) partPath(index int, extension string) string {
	return s.path(fmt.Sprintf("part-%d.%s", index, extension))
}

// Unfinished reports whether a path is, or was to be, an output whose run has not ended.
func Unfinished(path string) bool {
	path = filepath.Clean(path)
	s := stagingFor(nil, path)
	if isStaging(path) || s.publishing() {
		return true
	}
	awaited := isStaging(s.dir) || filepath.Base(path) == dataName && isStaging(filepath.Dir(path))
	return awaited && !exists(filepath.Join(path, manifest.Name))
}

func isStaging(dir string) bool {
	return exists(filepath.Join(dir, identityName)) && exists(filepath.Join(dir, setupLockName))
}

// publishing reports whether a finished output is on its way into an existing DST.
func (s staging) publishing() bool { return exists(s.path(oldName)) && exists(s.path(identityName)) }

// checkSpace refuses to start an output that cannot fit. What an earlier run staged is either kept
// or freed, so it counts as room.
func (s staging) checkSpace(size int64, o *Options) error {
	dir := s.dir
	for !exists(dir) && dir != filepath.Dir(dir) {
		dir = filepath.Dir(dir)
	}
	free := freeBytes(dir)
	if o.Sparse || free < 0 || free >= size {
		return nil
	}
	if size -= allocatedBytes(s.dir); free < size {
		return fmt.Errorf("%s needs %s, but its file system has %s free", s.dst, units.Bytes(size), units.Bytes(free))
	}
	return nil
}

// A claim is the right to write one part of a run.
type claim struct {
	identity
	part Part
	lock *os.File
}

// claim begins a run or joins the one that is staged.
func (s staging) claim(ctx context.Context, want identity, o *Options) (*claim, error) {
	if err := s.checkOurs(); err != nil {
		return nil, err
	}
	if err := s.disk.mkdirAll(s.dir); err != nil {
		return nil, err
	}
	setup, err := waitLock(ctx, s.path(setupLockName))
	if err != nil {
		return nil, err
	}
	defer setup.Close()
	begun, err := load[identity](s.path(identityName))
	if err != nil {
		return nil, err
	}
	c := &claim{identity: want, part: o.Part}
	if begun != nil {
		part, refusal := s.join(*begun, want, o)
		switch {
		case refusal == nil:
			c.identity, c.part = *begun, part
		case s.busy():
			return nil, s.errBusy()
		case !o.Overwrite || o.Resume || s.publishing():
			return nil, refusal
		default:
			begun = nil
		}
	}
	if begun == nil {
		if o.Part.gaps {
			return nil, errors.New("--part auto: a job array that begins an output must have consecutive tasks, such as --array=0-7")
		}
		if err := s.reset(want); err != nil {
			return nil, err
		}
	}
	if c.lock, err = tryLock(s.partPath(c.part.Index, "lock")); errors.Is(err, errLocked) {
		return nil, s.errBusy()
	}
	return c, err
}

// join returns the process's place in a run that has begun, or why it has none.
func (s staging) join(begun, want identity, o *Options) (Part, error) {
	const remedy = "start again with --overwrite in place of --resume"
	part, fits := o.Part.within(begun)
	switch {
	case !o.Resume && !o.shared:
		return part, fmt.Errorf("%s holds an unfinished output; go on with --resume, or start again with --overwrite", s.dir)
	case begun.Plan != want.Plan:
		return part, fmt.Errorf("%s was begun with other options or another model; repeat those options, or %s", s.dir, remedy)
	case begun.Source != want.Source:
		return part, fmt.Errorf("%s was begun from a source that has changed since; %s", s.dir, remedy)
	case !fits:
		return part, fmt.Errorf("%s was begun in %d parts; give --part I/%d, or %s", s.dir, begun.Parts, begun.Parts, remedy)
	}
	return part, nil
}

func (s staging) errBusy() error {
	return fmt.Errorf("another run is writing %s; wait for it or stop it", s.dst)
}

func (s staging) busy() bool {
	for _, name := range entryNames(s.dir) {
		if strings.HasSuffix(name, ".lock") && name != setupLockName {
			lock, err := tryLock(s.path(name))
			if err != nil {
				return true
			}
			lock.Close()
		}
	}
	return false
}

// checkOurs refuses a directory that has the staging's name but holds somebody else's files.
func (s staging) checkOurs() error {
	names := entryNames(s.dir)
	foreign := func(name string) bool { return name != setupLockName && !strings.HasPrefix(name, identityName) }
	if !slices.Contains(names, setupLockName) && slices.ContainsFunc(names, foreign) {
		return fmt.Errorf("%s is in the way and was not made by moeckpt; move it, or choose another destination", s.dir)
	}
	return nil
}

// reset empties the staging for a new run. The caller holds the setup lock.
func (s staging) reset(id identity) error {
	return inOrder(
		s.empty,
		func() error { return s.disk.mkdirAll(s.path(dataName)) },
		func() error { return save(s.disk, s.path(identityName), id) },
		func() error { return s.disk.sync(filepath.Dir(s.dir)) },
	)
}

// empty removes the run's identity first, so that no journal outlives its data, and leaves the
// setup lock, by which the directory is known as ours.
func (s staging) empty() error {
	for _, name := range append([]string{identityName}, entryNames(s.dir)...) {
		if name != setupLockName {
			if err := s.disk.removeAll(s.path(name)); err != nil {
				return err
			}
		}
	}
	return nil
}

func (s staging) remove() error {
	return inOrder(s.empty, func() error { return s.disk.removeAll(s.dir) })
}

func exists(path string) bool {
	_, err := os.Lstat(path)
	return err == nil
}

func sameFileSystem(a, b string) bool {
	var statA, statB unix.Stat_t
	return unix.Stat(a, &statA) == nil && unix.Stat(b, &statB) == nil && statA.Dev == statB.Dev
}

func hasSize(path string, size int64) bool {
	info, err := os.Stat(path)
	return err == nil && info.Mode().IsRegular() && info.Size() == size
}

// entryNames lists a directory; one that cannot be read has no entries.
func entryNames(dir string) []string {
	entries, _ := os.ReadDir(dir)
	names := make([]string, len(entries))
	for i, entry := range entries {
		names[i] = entry.Name()
	}
	return names
}
