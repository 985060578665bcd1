package run

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/moeckpt/moeckpt/internal/errkind"
	"github.com/moeckpt/moeckpt/internal/files"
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

const startAgain = "start again with --overwrite in place of --resume"

type staging struct {
	disk     disk
	dst, dir string
	// intact holds the files of an earlier output that were found to be as they were written.
	intact map[writtenFile]bool
}

func stagingFor(d disk, dst string) staging {
	dst = anchored(dst)
	s := staging{d, dst, dst + besideSuffix, map[writtenFile]bool{}}
	// A script's mkdir -p between two parts, or before a resumption, must not begin a second staging.
	begun := s.publishing() || isStaging(s.dir) && len(entryNames(dst)) == 0
	if exists(dst) && (!begun || !sameFileSystem(dst, s.dir)) {
		s.dir = filepath.Join(dst, insideName)
	}
	return s
}

// anchored returns a path for dst that stays true if publishing moves the working directory.
func anchored(dst string) string {
	if dst = files.Clean(dst); dst == "." || strings.HasPrefix(dst+"/", "../") {
		return files.Real(dst)
	}
	return dst
}

// Territory lists the directories whose contents a run for dst may replace.
func Territory(dst string) []string {
	dst = anchored(dst)
	return []string{dst, dst + besideSuffix}
}

func (s staging) path(name string) string { return filepath.Join(s.dir, name) }

func (s staging) partPath(index int, extension string) string {
	return s.path(fmt.Sprintf("part-%d.%s", index, extension))
}

// Unfinished reports whether a path is, or was to be, an output whose run has not ended.
func Unfinished(path string) bool {
	s := stagingFor(nil, path)
	path = s.dst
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
func (s staging) publishing() bool { return exists(s.path(oldName)) && !s.spent() }

// spent reports whether the staging holds no run: it was given up, or its output has been published.
func (s staging) spent() bool {
	renamed := !exists(s.path(dataName)) && exists(filepath.Join(s.dst, manifest.Name))
	movedIn := exists(s.path(clearedName)) && isEmpty(s.path(dataName))
	return renamed || movedIn || !exists(s.path(identityName))
}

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
	defer unlock(setup)
	c := &claim{identity: want, part: o.Part}
	fresh := s.spent()
	if !fresh {
		switch refusal := s.join(c, o); {
		case refusal == nil:
		case s.busy():
			return nil, s.errBusy()
		case !o.startsAgain() || s.publishing() || !errors.Is(refusal, ErrUnfinished):
			return nil, refusal
		default:
			fresh = true
		}
	}
	if fresh {
		if o.Part.gaps {
			return nil, errors.New("--part auto: a job array that begins an output must have consecutive tasks, such as --array=0-7")
		}
		if s.busy() {
			return nil, s.errBusy()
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

// join gives a claim its place in the run that has begun, or says why it has none.
func (s staging) join(c *claim, o *Options) error {
	begun, err := load[identity](s.path(identityName))
	if err != nil {
		return err
	}
	part, fits := o.Part.within(*begun)
	current := begun.Version == journalVersion
	switch {
	case !o.Resume && !o.shared:
		return errkind.Errorf(ErrUnfinished, "%s holds an unfinished output; go on with --resume, or start again with --overwrite", s.dir)
	case current && begun.Plan != c.Plan:
		return errkind.Errorf(ErrUnfinished, "%s was begun with other options or another model; repeat those options, or %s", s.dir, startAgain)
	case begun.Source != c.Source || current && begun.Sample != c.Sample:
		return s.errSourceChanged()
	case !fits:
		return errkind.Errorf(ErrUnfinished, "%s was begun in %d parts; give --part I/%d, or %s", s.dir, begun.Parts, begun.Parts, startAgain)
	case !current:
		if err := s.upgrade(begun, c.identity, o); err != nil {
			return err
		}
	}
	c.identity, c.part = *begun, part
	return nil
}

// upgrade takes over a run that an earlier release began. That release may have planned the same
// command differently, and then its files are of no use. Its journals are left for the parts to judge.
func (s staging) upgrade(begun *identity, want identity, o *Options) error {
	switch {
	case s.busy():
		return s.errBusy()
	case begun.Plan == want.Plan:
	case s.publishing():
		o.Warn(s.dst + " is published as an earlier release wrote it, which may have been with other options")
		return nil
	default:
		if err := s.removeEntries(s.path(dataName), ""); err != nil {
			return err
		}
	}
	begun.Version, begun.Plan, begun.Sample = journalVersion, want.Plan, want.Sample
	return inOrder(func() error { return s.disk.sync(s.path(dataName)) }, func() error { return save(s.disk, s.path(identityName), begun) })
}

func (s staging) errSourceChanged() error {
	return errkind.Errorf(errors.Join(ErrSourceChanged, ErrUnfinished), "%s was begun from a source that has changed since; %s", s.dir, startAgain)
}

func (s staging) errBusy() error {
	return errkind.Errorf(ErrBusy, "another run is writing %s; wait for it or stop it", s.dst)
}

func (s staging) busy() bool {
	for _, name := range entryNames(s.dir) {
		if strings.HasSuffix(name, ".lock") && name != setupLockName {
			lock, err := tryLock(s.path(name))
			if err != nil {
				return true
			}
			unlock(lock)
		}
	}
	return false
}

// checkOurs refuses a directory that has the staging's name but holds somebody else's files.
func (s staging) checkOurs() error {
	names := entryNames(s.dir)
	foreign := func(name string) bool {
		// NFS and FUSE keep a removed file under a hidden name until it is closed.
		return !strings.HasPrefix(name, identityName) && !strings.HasPrefix(name, ".nfs") && !strings.HasPrefix(name, ".fuse_hidden")
	}
	if !slices.Contains(names, setupLockName) && slices.ContainsFunc(names, foreign) {
		return errkind.Errorf(ErrExists, "%s is in the way and was not made by moeckpt; move it, or choose another destination", s.dir)
	}
	return nil
}

// forget removes a part's journal, which must be gone before its files are emptied. If the part had
// finished, another process may be publishing those files.
func (s staging) forget(journal string, finished bool) error {
	if finished {
		lock, err := tryLock(s.path(publishLockName))
		if err != nil {
			return s.errBusy()
		}
		defer unlock(lock)
		if s.spent() || s.publishing() {
			return s.errBusy()
		}
	}
	return inOrder(func() error { return s.disk.removeAll(journal) }, func() error { return s.disk.sync(s.dir) })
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

// abandon ends the run that is staged, which leaves the rest to sweep.
func (s staging) abandon() error { return s.disk.removeAll(s.path(identityName)) }

// empty removes the run's identity first, so that no journal outlives its data, and leaves the
// setup lock, by which the directory is known as ours.
func (s staging) empty() error {
	return inOrder(s.abandon, func() error { return s.removeEntries(s.dir, setupLockName) })
}

func (s staging) removeEntries(dir, except string) error {
	for _, name := range entryNames(dir) {
		if name != except {
			if err := s.disk.removeAll(filepath.Join(dir, name)); err != nil {
				return err
			}
		}
	}
	return nil
}

// sweep removes what is left of a spent staging, in either of its places. Each process calls it when
// it has closed its files and locks, and the last one does the work: NFS and FUSE cannot remove a
// directory in which a file is open. They also learn late of a close, hence the retries.
func (s staging) sweep(warn func(string)) {
	for _, s.dir = range []string{s.dst + besideSuffix, filepath.Join(s.dst, insideName)} {
		err := s.removeIfSpent()
		for pause := time.Millisecond; errors.Is(err, unix.ENOTEMPTY) && pause < time.Second; pause *= 2 {
			time.Sleep(pause)
			err = s.removeIfSpent()
		}
		if err != nil && exists(s.dir) {
			warn(fmt.Sprintf("the staging %s is no longer needed, but is left behind: %v", s.dir, err))
		}
	}
}

func (s staging) removeIfSpent() error {
	if info, err := os.Lstat(s.dir); err != nil || !info.IsDir() || s.checkOurs() != nil || !s.spent() {
		return nil //nolint:nilerr // there is nothing of ours
	}
	if names := entryNames(s.dir); slices.Contains(names, setupLockName) {
		setup, err := waitLock(context.Background(), s.path(setupLockName))
		if err != nil {
			return err
		}
		if !s.spent() || s.busy() {
			unlock(setup)
			return nil
		}
		// A lock file is removed by its holder, or it might be removed from under the next one.
		err = inOrder(s.empty, func() error { return s.disk.removeAll(s.path(setupLockName)) })
		if unlock(setup); err != nil {
			return err
		}
	}
	if err := s.disk.removeEmpty(s.dir); !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	return nil
}

func exists(path string) bool {
	_, err := os.Lstat(path)
	return err == nil
}

func isEmpty(dir string) bool {
	entries, err := os.ReadDir(dir)
	return err == nil && len(entries) == 0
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
