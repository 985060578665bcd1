package run

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/moeckpt/moeckpt/internal/errkind"
	"github.com/moeckpt/moeckpt/internal/files"
	"github.com/moeckpt/moeckpt/internal/manifest"
)

// checkDestination returns the output that DST holds, if any, provided that the options allow for one.
// If it is to be replaced, the given share of its files is compared with their checksums.
func (s staging) checkDestination(ctx context.Context, o *Options, share Part) (*manifest.Manifest, error) {
	if s.publishing() {
		return nil, nil
	}
	old, err := inspectDestination(s.dst)
	if err == nil && o.Overwrite {
		err = s.checkHoldsNoInput(o.Inputs)
	}
	switch {
	case err != nil || old == nil:
		return nil, err
	case o.Overwrite:
		return old, s.checkReplaceable(ctx, o, old, share)
	case !o.Resume && !o.shared:
		return nil, errExists(s.dst)
	}
	return old, nil
}

// checkHoldsNoInput finds the source in what is to be replaced, even under another name or mount.
func (s staging) checkHoldsNoInput(inputs []Input) error {
	names := map[files.Version]string{}
	for _, input := range inputs {
		if file, ok := input.File.(*files.File); ok {
			names[file.Version()] = file.Name()
		}
	}
	dirs := []string{s.dst}
	if isStaging(s.dst + besideSuffix) {
		dirs = Territory(s.dst)
	}
	for _, dir := range dirs {
		err := fs.WalkDir(os.DirFS(dir), ".", func(name string, _ fs.DirEntry, _ error) error {
			if version, err := files.VersionOf(filepath.Join(dir, name)); err == nil && names[version] != "" {
				return fmt.Errorf("%s holds %s, which is part of the source; choose another destination", dir, names[version])
			}
			return nil
		})
		if err != nil {
			return err
		}
	}
	return nil
}

// inspectDestination returns the manifest of the output that DST already holds, or nil if DST is
// absent or empty. Anything else in DST is an error, since it is never ours to replace.
func inspectDestination(dst string) (*manifest.Manifest, error) {
	if !exists(dst) {
		return nil, nil
	}
	entries, err := os.ReadDir(dst)
	if err != nil {
		return nil, errkind.Errorf(ErrExists, "%s exists and is not a directory that can be written; choose another destination", dst)
	}
	if !slices.ContainsFunc(entries, func(e fs.DirEntry) bool { return !bystander(e.Name()) }) {
		return nil, nil
	}
	old, err := manifest.Read(dst)
	if err == nil && old == nil {
		err = errkind.Errorf(ErrExists, "%s exists and is not an output of moeckpt, so it is never replaced; choose another destination", dst)
	}
	return old, err
}

// bystander reports whether an entry of DST belongs to no checkpoint.
func bystander(name string) bool { return name == insideName || name == "lost+found" }

// checkReplaceable refuses to replace an output that somebody has added to, changed or write-protected.
func (s staging) checkReplaceable(ctx context.Context, o *Options, old *manifest.Manifest, share Part) error {
	unlisted, err := unlistedFiles(s.dst, old)
	if err != nil {
		return err
	} else if len(unlisted) > 0 {
		return errkind.Errorf(ErrExists, "%s holds files that moeckpt did not write, such as %s (%d in all); move them, or choose another destination", s.dst, unlisted[0], len(unlisted))
	}
	var own []manifest.File
	seen := map[string]bool{}
	for i, file := range old.Files {
		if i%share.Count == share.Index {
			own = append(own, file)
		}
		for name := filepath.Dir(file.Path); !seen[name]; name = filepath.Dir(name) {
			dir := filepath.Join(s.dst, name)
			if seen[name] = true; errors.Is(unix.Access(dir, unix.W_OK), fs.ErrPermission) {
				return errkind.Errorf(ErrExists, "%s is read-only, so %s is not replaced; make it writable, or choose another destination", dir, s.dst)
			}
		}
	}
	return s.checkUnchanged(ctx, o, own)
}

// A writtenFile is one version of a file that a manifest lists.
type writtenFile struct {
	listed  manifest.File
	version files.Version
}

// checkUnchanged compares those of the listed files that DST has with their checksums. It reads no
// version of a file twice.
func (s staging) checkUnchanged(ctx context.Context, o *Options, listed []manifest.File) error {
	var unknown []manifest.File
	var versions []writtenFile
	for _, file := range listed {
		version, err := files.VersionOf(filepath.Join(s.dst, file.Path))
		if !errors.Is(err, fs.ErrNotExist) && !s.intact[writtenFile{file, version}] {
			unknown, versions = append(unknown, file), append(versions, writtenFile{file, version})
		}
	}
	if len(unknown) == 0 {
		return nil
	}
	checked, err := compareFiles(ctx, s.dst, unknown, o.Workers, o.Checking)
	if err != nil {
		return err
	} else if len(checked.Problems) > 0 {
		first := checked.Problems[0]
		return errkind.Errorf(ErrExists, "%s has changed since moeckpt wrote it (%s), so it is never replaced; move it, or choose another destination",
			filepath.Join(s.dst, first.Path), first.Problem)
	}
	for _, version := range versions {
		s.intact[version] = true
	}
	return nil
}

func unlistedFiles(dir string, m *manifest.Manifest) ([]string, error) {
	listed := map[string]bool{manifest.Name: true}
	for _, file := range m.Files {
		listed[file.Path] = true
	}
	var unlisted []string
	err := fs.WalkDir(os.DirFS(dir), ".", func(name string, entry fs.DirEntry, err error) error {
		switch {
		case bystander(name) && entry.IsDir():
			return fs.SkipDir
		case err == nil && !entry.IsDir() && !listed[name]:
			unlisted = append(unlisted, name)
		}
		return err
	})
	return unlisted, err
}

// wholeOutput is the share that has every file.
var wholeOutput = Part{Count: 1}

// publish gives the finished output its name.
func (s staging) publish(ctx context.Context, o *Options) error {
	if !exists(s.dst) {
		return inOrder(
			func() error { return s.disk.rename(s.path(dataName), s.dst) },
			func() error { return s.disk.sync(filepath.Dir(s.dst)) },
		)
	}
	// A long run gives people time to put things in DST, so look again.
	if _, err := s.checkDestination(ctx, &Options{Overwrite: o.Overwrite, Workers: o.Workers, Checking: o.Checking}, wholeOutput); err != nil {
		return err
	}
	return s.moveIn(ctx, o)
}

// moveIn replaces the entries of DST by those of the output. The old marker leaves first and the new
// one comes last, so that no framework ever takes a mixture for a checkpoint. After an error it puts
// back what it has moved; after a crash it can go on from any point.
func (s staging) moveIn(ctx context.Context, o *Options) error {
	m := &move{staging: s}
	err := inOrder(
		func() error { return m.clear(ctx, o) },
		func() error {
			names := markerLast(entryNames(s.path(dataName)), o.Manifest.Marker)
			return m.entries(s.path(dataName), s.dst, names, len(names)-2)
		},
	)
	for i := len(m.undo) - 1; err != nil && i >= 0 && m.undo[i]() == nil; i-- {
		_ = s.disk.sync(s.dst) // The error that led here matters more.
	}
	return err
}

// A move is the publishing of an output into an existing DST, with what undoes each step so far.
type move struct {
	staging
	undo []func() error
}

// clear empties DST into the staging, where its entries are removed with the rest.
func (m *move) clear(ctx context.Context, o *Options) error {
	if exists(m.path(clearedName)) {
		return nil
	}
	old, _ := manifest.Read(m.dst)
	if old == nil {
		old, _ = manifest.Read(m.path(oldName))
	}
	old = cmp.Or(old, &manifest.Manifest{})
	names := markerLast(slices.DeleteFunc(entryNames(m.dst), bystander), old.Marker)
	slices.Reverse(names)
	return inOrder(
		// Days may lie between a crash and the run that goes on from it.
		func() error { return m.checkReplaceable(ctx, o, old, wholeOutput) },
		func() error { return m.mark(oldName) },
		func() error { return m.entries(m.dst, m.path(oldName), names, 0) },
		func() error { return m.mark(clearedName) },
	)
}

// mark makes one of the directories that tell how far the move has come.
func (m *move) mark(name string) error {
	if exists(m.path(name)) {
		return nil
	}
	if err := m.disk.mkdirAll(m.path(name)); err != nil {
		return err
	}
	m.undo = append(m.undo, func() error {
		return inOrder(func() error { return m.disk.removeEmpty(m.path(name)) }, func() error { return m.disk.sync(m.dir) })
	})
	return m.disk.sync(m.dir)
}

// entries moves the named entries. It syncs DST after the one with the index barrier, and at the end.
func (m *move) entries(fromDir, toDir string, names []string, barrier int) error {
	for i, name := range names {
		from, to := filepath.Join(fromDir, name), filepath.Join(toDir, name)
		if exists(to) {
			return errkind.Errorf(ErrExists, "%s was put in %s while its output was being published; move it, and go on with --resume", name, m.dst)
		}
		if err := m.disk.rename(from, to); err != nil {
			return err
		}
		m.undo = append(m.undo, func() error { return m.disk.rename(to, from) })
		if i == barrier || i == len(names)-1 {
			if err := m.disk.sync(m.dst); err != nil {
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

func errExists(dst string) error {
	return errkind.Errorf(ErrExists, "%s exists; replace it with --overwrite, or choose another destination", dst)
}
