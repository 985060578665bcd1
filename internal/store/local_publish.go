package store

import (
	"errors"
	"io/fs"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/moeckpt/moeckpt/internal/errkind"
)

// These exist in the staging only while an output is moved into an existing DST.
const (
	oldDir     = "old"     // takes what DST held
	clearedDir = "cleared" // says that it has taken all
)

func (s *staging) Publish(p Publication) error {
	data := s.path(DataDir)
	if s.State() != Publishing {
		if err := InOrder(s.syncDirectories, func() error { return p.Verify(data) }); err != nil {
			return err
		}
		if !Exists(s.dst) {
			return InOrder(func() error { return s.disk.Rename(data, s.dst) }, func() error { return s.disk.Sync(Dir(s.dst)) })
		}
	}
	m, names := &move{staging: s}, markerLast(Names(data), p.Marker)
	err := InOrder(func() error { return m.clear(p) }, func() error { return m.entries(data, s.dst, names, len(names)-2) })
	for i := len(m.undo) - 1; err != nil && i >= 0 && m.undo[i]() == nil; i-- {
		_ = s.disk.Sync(s.dst) // The error that led here matters more.
	}
	return err
}

// checkWritable refuses to replace an output that has a read-only directory.
func (s *staging) checkWritable() error {
	err := Walk(s.dst, func(name string, entry fs.DirEntry) error {
		if dir := Join(s.dst, name); Bystander(name) {
			return fs.SkipDir
		} else if entry.IsDir() && errors.Is(unix.Access(dir, unix.W_OK), fs.ErrPermission) {
			return errkind.Errorf(ErrExists, "%s is read-only, so %s is not replaced; make it writable, or choose another destination", dir, s.dst)
		}
		return nil
	})
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	return err
}

// A move replaces the entries of an existing DST, one rename at a time. After an error it is undone;
// after a crash it can go on from any point.
type move struct {
	*staging
	undo []func() error
}

// clear empties DST into the staging, where its entries are removed with the rest.
func (m *move) clear(p Publication) error {
	if Exists(m.path(clearedDir)) {
		return nil
	}
	// Listed before the check, so that nothing is moved that came after it.
	names := slices.DeleteFunc(Names(m.dst), Bystander)
	marker, err := p.CheckOld(m.path(oldDir))
	if err != nil {
		return err
	}
	names = markerLast(names, marker)
	slices.Reverse(names)
	return InOrder(
		m.checkWritable,
		func() error { return m.mark(oldDir) },
		func() error { return m.entries(m.dst, m.path(oldDir), names, 0) },
		func() error { return m.mark(clearedDir) },
	)
}

// mark makes one of the directories that tell how far the move has come.
func (m *move) mark(name string) error {
	if Exists(m.path(name)) {
		return nil
	}
	if err := m.disk.MkdirAll(m.path(name)); err != nil {
		return err
	}
	sync := func() error { return m.disk.Sync(m.dir) }
	m.undo = append(m.undo, func() error { return InOrder(func() error { return m.disk.RemoveEmpty(m.path(name)) }, sync) })
	return sync()
}

// entries moves the named entries. It syncs DST after the one with the index barrier, and at the end.
func (m *move) entries(fromDir, toDir string, names []string, barrier int) error {
	for i, name := range names {
		from, to := Join(fromDir, name), Join(toDir, name)
		if Exists(to) {
			return errkind.Errorf(ErrExists, "%s was put in %s while its output was being published; move it, and go on with --resume", name, m.dst)
		}
		if err := m.disk.Rename(from, to); err != nil {
			return err
		}
		m.undo = append(m.undo, func() error { return m.disk.Rename(to, from) })
		if i == barrier || i == len(names)-1 {
			if err := m.disk.Sync(m.dst); err != nil {
				return err
			}
		}
	}
	return nil
}

func markerLast(names []string, marker string) []string {
	top, _, _ := strings.Cut(marker, "/")
	if i := slices.Index(names, top); i >= 0 {
		names = append(slices.Delete(names, i, i+1), top)
	}
	return names
}
