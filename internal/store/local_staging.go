package store

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"slices"
	"strings"
	"sync"
	"syscall"
	"time"

	"github.com/moeckpt/moeckpt/internal/cores"
	"github.com/moeckpt/moeckpt/internal/errkind"
	"github.com/moeckpt/moeckpt/internal/units"
	"github.com/moeckpt/moeckpt/internal/workers"
)

// BesideStaging ends the name of a local staging that lies beside its destination.
const BesideStaging = ".partial"

// A staging is the local Sink. It is DST.partial or, if DST exists (it may be a mount point),
// DST/.moeckpt.partial. The output grows in its DataDir, so that it never looks like a checkpoint itself.
type staging struct {
	disk     Disk
	pool     *Pool
	dst, dir string

	mu       sync.Mutex
	unsynced map[string]bool // the directories in which files were created
}

// Sink implements Store.
func (l Local) Sink(dst string, noSync bool) (Sink, error) {
	pool := newPool(func(path string, version Version) (Reader, error) { return openInode(path, version, os.O_WRONLY) })
	s := &staging{disk: osDisk{noSync, pool}, pool: pool, dst: dst, dir: dst + BesideStaging, unsynced: map[string]bool{}}
	if l.WrapDisk != nil {
		s.disk = l.WrapDisk(s.disk)
	}
	// A script's mkdir -p between two parts, or before a resumption, must not begin a second staging.
	begun := s.State() == Publishing || IsStaging(s.dir) && len(Names(dst)) == 0
	if Exists(dst) && (!begun || !sameFileSystem(dst, s.dir)) {
		s.dir = Join(dst, InsideStaging)
	}
	return s, nil
}

func (s *staging) Staging() string         { return s.dir }
func (s *staging) path(name string) string { return s.dir + "/" + name }
func (s *staging) file(name string) string { return s.dir + "/" + DataDir + "/" + name }

func (s *staging) State() State {
	entries, err := List(s.path(DataDir))
	renamed := errors.Is(err, fs.ErrNotExist) && len(Names(s.dst)) > 0
	movedIn := err == nil && len(entries) == 0 && Exists(s.path(clearedDir))
	switch {
	case renamed, movedIn, !Exists(s.path(RunRecord)):
		return Idle
	case Exists(s.path(oldDir)):
		return Publishing
	}
	return Writing
}

func (s *staging) Check(size int64) error {
	if !s.ours() {
		return errkind.Errorf(ErrExists, "%s is in the way and was not made by moeckpt; move it, or choose another destination", s.dir)
	}
	// What an earlier run staged is either kept or freed, so it counts as room.
	if free := freeBytes(s.dir); free >= 0 && free < size {
		if size -= allocatedBytes(s.dir); free < size {
			return fmt.Errorf("%s needs %s, but its file system has %s free", s.dst, units.Bytes(size), units.Bytes(free))
		}
	}
	return s.checkWritable()
}

// ours reports whether the staging's name is free of anybody else's files.
func (s *staging) ours() bool {
	names := Names(s.dir)
	return slices.Contains(names, SetupLock) || !slices.ContainsFunc(names, func(name string) bool {
		// NFS and FUSE keep a removed file under a hidden name until it is closed.
		return !strings.HasPrefix(name, RunRecord) && !strings.HasPrefix(name, ".nfs") && !strings.HasPrefix(name, ".fuse_hidden")
	})
}

func (s *staging) Lock(name string) (unlock func(), err error) {
	if name != SetupLock {
		return flock(s.path(name))
	}
	if err := s.disk.MkdirAll(s.dir); err != nil {
		return nil, err
	}
	if unlock, err = flock(s.path(name)); errors.Is(err, fs.ErrNotExist) {
		err = ErrLocked // Its holder has just removed the staging.
	}
	return unlock, err
}

func (s *staging) Reset() error {
	if s.State() == Publishing {
		return errkind.Errorf(ErrExists, "%s was being replaced when its run stopped; repeat that run with --resume first", s.dst)
	}
	return InOrder(s.empty, func() error { return s.disk.MkdirAll(s.path(DataDir)) }, func() error { return s.disk.Sync(Dir(s.dir)) })
}

// empty removes the RunRecord first, so that no journal outlives its data, and leaves the
// SetupLock, by which the directory is known as ours.
func (s *staging) empty() error {
	for _, name := range append([]string{RunRecord}, Names(s.dir)...) {
		if name != SetupLock {
			if err := s.disk.RemoveAll(s.path(name)); err != nil {
				return err
			}
		}
	}
	return nil
}

func (s *staging) Save(record string, data []byte) error {
	path, temporary := s.path(record), s.path(record+".new")
	syncStaging := func() error { return s.disk.Sync(s.dir) }
	if data == nil {
		return InOrder(func() error { return s.disk.RemoveAll(path) }, syncStaging)
	}
	return InOrder(
		s.syncDirectories, // The record may speak of their files.
		func() error { return s.disk.Create(temporary, int64(len(data))) },
		func() error { return s.disk.WriteAt(temporary, data, 0) },
		func() error { return s.finish(temporary) },
		func() error { return s.disk.Rename(temporary, path) },
		syncStaging,
	)
}

func (s *staging) Create(name string, size int64) error {
	s.mu.Lock()
	for dir := name; dir != "."; {
		dir = Dir(dir)
		s.unsynced[s.file(dir)] = true
	}
	s.mu.Unlock()
	return InOrder(func() error { return s.disk.MkdirAll(s.file(Dir(name))) }, func() error { return s.disk.Create(s.file(name), size) })
}

func (s *staging) syncDirectories() error {
	s.mu.Lock()
	defer s.mu.Unlock()
	dirs := slices.Sorted(maps.Keys(s.unsynced))
	err := workers.Each(context.Background(), min(cores.Count(), maxBusy), len(dirs), func(i int) error { return s.disk.Sync(dirs[i]) })
	if err == nil {
		clear(s.unsynced)
	}
	return err
}

func (s *staging) WriteAt(name string, data []byte, offset int64) error {
	return s.disk.WriteAt(s.file(name), data, offset)
}

func (s *staging) WriteBack(name string, offset, size int64, wait bool) error {
	return s.disk.WriteBack(s.file(name), offset, size, wait)
}

func (s *staging) Sync(name string) error   { return s.disk.Sync(s.file(name)) }
func (s *staging) Finish(name string) error { return s.finish(s.file(name)) }
func (s *staging) finish(path string) error {
	return errors.Join(s.disk.Sync(path), s.pool.forget(path))
}

func (s *staging) Has(name string, size int64) bool {
	version, err := Local{}.Version(s.file(name))
	return err == nil && version.Size == size
}

// Close looks in both places in which a staging may lie. Of several processes the last does the work,
// since NFS and FUSE cannot remove a directory in which a file is open. They also learn late of a
// close, hence the retries.
func (s *staging) Close() (failure error) {
	s.pool.Close() // Only a run that has failed leaves files open.
	for _, dir := range []string{s.dst + BesideStaging, Join(s.dst, InsideStaging)} {
		place := &staging{disk: s.disk, dst: s.dst, dir: dir}
		err := place.removeIfIdle()
		for pause := time.Millisecond; errors.Is(err, syscall.ENOTEMPTY) && pause < time.Second; pause *= 2 {
			time.Sleep(pause)
			err = place.removeIfIdle()
		}
		if err != nil && !errors.Is(err, fs.ErrNotExist) {
			failure = fmt.Errorf("the staging %s is no longer needed, but is left behind: %w", dir, err)
		}
	}
	return failure
}

func (s *staging) removeIfIdle() error {
	if !IsDir(s.dir) || isLink(s.dir) || !s.ours() || s.State() != Idle {
		return nil
	}
	if Exists(s.path(SetupLock)) {
		unlock, err := LockSetup(context.Background(), s)
		if err != nil {
			return err
		} else if s.State() != Idle || Busy(s) {
			unlock()
			return nil
		}
		// A lock file is removed by its holder, or it might be removed from under the next one.
		err = InOrder(s.empty, func() error { return s.disk.RemoveAll(s.path(SetupLock)) })
		if unlock(); err != nil {
			return err
		}
	}
	return s.disk.RemoveEmpty(s.dir)
}
