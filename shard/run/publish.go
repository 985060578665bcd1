package run

import (
	"cmp"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/moeckpt/moeckpt/internal/manifest"
)

// checkDestination returns the output that DST holds, if any, provided that the options allow for one.
func (s staging) checkDestination(o *Options) (*manifest.Manifest, error) {
	if s.publishing() {
		return nil, nil
	}
	old, err := inspectDestination(s.dst)
	switch {
	case err != nil || old == nil:
		return nil, err
	case o.Overwrite:
		return old, checkReplaceable(s.dst, old)
	case !o.Resume && !o.shared:
		return nil, errExists(s.dst)
	}
	return old, nil
}

// inspectDestination returns the manifest of the output that DST already holds, or nil if DST is
// absent or empty. Anything else in DST is an error, since it is never ours to replace.
func inspectDestination(dst string) (*manifest.Manifest, error) {
	if !exists(dst) {
		return nil, nil
	}
	entries, err := os.ReadDir(dst)
	if err != nil {
		return nil, fmt.Errorf("%s exists and is not a directory that can be written; choose another destination", dst)
	}
	if !slices.ContainsFunc(entries, func(e fs.DirEntry) bool { return !bystander(e.Name()) }) {
		return nil, nil
	}
	old, err := manifest.Read(dst)
	if err == nil && old == nil {
		err = fmt.Errorf("%s exists and is not an output of moeckpt, so it is never replaced; choose another destination", dst)
	}
	return old, err
}

// bystander reports whether an entry of DST belongs to no checkpoint.
func bystander(name string) bool { return name == insideName || name == "lost+found" }

// checkReplaceable refuses to replace an output to which somebody has added.
func checkReplaceable(dst string, old *manifest.Manifest) error {
	unlisted, err := unlistedFiles(dst, old)
	if err == nil && len(unlisted) > 0 {
		err = fmt.Errorf("%s holds files that moeckpt did not write, such as %s (%d in all); move them, or choose another destination", dst, unlisted[0], len(unlisted))
	}
	return err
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

// publish gives the finished output its name, and removes the staging.
func (s staging) publish(marker string, overwrite bool) error {
	if !exists(s.dst) {
		return inOrder(
			func() error { return s.disk.rename(s.path(dataName), s.dst) },
			func() error { return s.disk.sync(filepath.Dir(s.dst)) },
			s.remove,
		)
	}
	// A long run gives people time to put things in DST, so look again.
	if _, err := s.checkDestination(&Options{Overwrite: overwrite}); err != nil {
		return err
	}
	return inOrder(
		func() error { return s.disk.mkdirAll(s.path(oldName)) },
		func() error { return s.disk.sync(s.dir) },
		func() error { return s.moveIn(marker) },
	)
}

// moveIn replaces the entries of DST by those of the output, and can go on after a crash at any
// point. The old marker leaves first and the new one comes last, so that no framework ever takes
// a mixture for a checkpoint.
func (s staging) moveIn(marker string) error {
	if !exists(s.path(clearedName)) {
		if err := s.moveOut(); err != nil {
			return err
		}
	}
	names := markerLast(entryNames(s.path(dataName)), marker)
	return inOrder(func() error { return s.moveEntries(s.path(dataName), s.dst, names, len(names)-2) }, s.remove)
}

// moveOut empties DST into the staging, where its entries are removed with the rest.
func (s staging) moveOut() error {
	old, _ := manifest.Read(s.dst)
	if old == nil {
		old, _ = manifest.Read(s.path(oldName))
	}
	old = cmp.Or(old, &manifest.Manifest{})
	// Days may lie between a crash and the run that goes on from it.
	if err := checkReplaceable(s.dst, old); err != nil {
		return err
	}
	names := markerLast(slices.DeleteFunc(entryNames(s.dst), bystander), old.Marker)
	slices.Reverse(names)
	return inOrder(
		func() error { return s.moveEntries(s.dst, s.path(oldName), names, 0) },
		func() error { return s.disk.mkdirAll(s.path(clearedName)) },
		func() error { return s.disk.sync(s.dir) },
	)
}

// moveEntries syncs DST after the entry with the index barrier, and at the end.
func (s staging) moveEntries(from, to string, names []string, barrier int) error {
	for i, name := range names {
		if err := s.disk.rename(filepath.Join(from, name), filepath.Join(to, name)); err != nil {
			return err
		}
		if i == barrier || i == len(names)-1 {
			if err := s.disk.sync(s.dst); err != nil {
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
	return fmt.Errorf("%s exists; replace it with --overwrite, or choose another destination", dst)
}
