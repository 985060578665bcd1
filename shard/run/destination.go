package run

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"path"
	"slices"

	"github.com/moeckpt/moeckpt/internal/errkind"
	"github.com/moeckpt/moeckpt/internal/manifest"
	"github.com/moeckpt/moeckpt/internal/store"
)

// Territory lists the directories whose contents a run for dst may replace.
func Territory(dst string) []string {
	dst = store.Anchor(dst)
	return []string{dst, dst + store.BesideStaging}
}

// Unfinished reports whether a path is, or was to be, an output whose run has not ended.
func Unfinished(dst string) bool {
	r, err := newRunner(dst, Options{})
	if err != nil {
		return false
	}
	state := r.sink.State()
	awaited := state == store.Writing || path.Base(r.dst) == store.DataDir && store.IsStaging(store.Dir(r.dst))
	return state == store.Publishing || store.IsStaging(r.dst) || awaited && !store.Exists(store.Join(r.dst, manifest.Name))
}

// checkDestination returns the output that DST holds, if any, provided that the options allow for one.
// If it is to be replaced, the process's share of its files is compared with their checksums.
func (r *runner) checkDestination(ctx context.Context) (*manifest.Manifest, error) {
	if r.sink.State() == store.Publishing {
		return nil, nil
	}
	old, err := r.earlierOutput()
	switch {
	case err != nil:
		return nil, err
	case r.Overwrite:
		return old, store.InOrder(r.checkHoldsNoInput, func() error { return r.checkReplaceable(ctx, old, r.Part) })
	case old != nil && !r.Resume && !r.shared:
		return nil, r.errExists()
	}
	return old, nil
}

// checkAgain checks DST just before it is replaced, since a long run, or the days after a crash, give
// people time to put things there. It returns the old marker.
func (r *runner) checkAgain(ctx context.Context, aside string, interrupted bool) (marker string, err error) {
	var old *manifest.Manifest
	if interrupted {
		if old, _ = manifest.Read(r.dst); old == nil && aside != "" {
			old, _ = manifest.Read(aside)
		}
	} else if old, err = r.earlierOutput(); err != nil {
		return "", err
	} else if old != nil && !r.Overwrite {
		return "", r.errExists()
	}
	old = cmp.Or(old, &manifest.Manifest{})
	return old.Marker, r.checkReplaceable(ctx, old, Part{Count: 1})
}

// earlierOutput returns the manifest of the output that DST holds, or nil if DST is absent or empty.
// Anything else in DST is an error, since it is never ours to replace.
func (r *runner) earlierOutput() (*manifest.Manifest, error) {
	if absent, err := store.Absent(r.dst); absent || err != nil {
		return nil, err
	}
	entries, err := store.List(r.dst)
	if err != nil && store.IsRemote(r.dst) && !errors.Is(err, fs.ErrNotExist) {
		return nil, err
	} else if err != nil {
		return nil, errkind.Errorf(ErrExists, "%s exists and is not a directory that can be written; choose another destination", r.dst)
	}
	if !slices.ContainsFunc(entries, func(e fs.DirEntry) bool { return !store.Bystander(e.Name()) }) {
		return nil, nil
	}
	old, err := manifest.Read(r.dst)
	if err == nil && old == nil {
		err = errkind.Errorf(ErrExists, "%s exists and is not an output of moeckpt, so it is never replaced; choose another destination", r.dst)
	}
	return old, err
}

// checkHoldsNoInput finds the source in what is to be replaced, even under another name or mount.
func (r *runner) checkHoldsNoInput() error {
	names := map[store.Version]string{}
	for _, input := range r.Inputs {
		// An object store removes the old output before the inputs are last checked.
		if file, ok := input.File.(*store.File); ok && (!input.Replaceable || store.IsRemote(r.dst)) {
			names[file.Version()] = file.Name()
		}
	}
	for _, dir := range Territory(r.dst) {
		var held string
		if dir == r.dst || store.IsStaging(dir) {
			_ = store.Walk(dir, func(name string, _ fs.DirEntry) error { // What cannot be listed cannot be removed either.
				if version, err := store.VersionOf(store.Join(dir, name)); err == nil {
					held = cmp.Or(held, names[version])
				}
				return nil
			})
		}
		if held != "" {
			return fmt.Errorf("%s holds %s, which is part of the source; choose another destination", dir, held)
		}
	}
	return nil
}

// checkReplaceable refuses to replace an output that somebody has added to, or in whose share a file has changed.
func (r *runner) checkReplaceable(ctx context.Context, old *manifest.Manifest, share Part) error {
	if old == nil {
		return nil
	} else if absent, err := store.Absent(r.dst); absent || err != nil {
		return err
	}
	unlisted, err := unlistedFiles(r.dst, old)
	if err != nil {
		return err
	} else if len(unlisted) > 0 {
		return errkind.Errorf(ErrExists, "%s holds files that moeckpt did not write, such as %s (%d in all); move them, or choose another destination", r.dst, unlisted[0], len(unlisted))
	}
	var own []manifest.File
	for i := share.Index; i < len(old.Files); i += share.Count {
		own = append(own, old.Files[i])
	}
	return r.checkUnchanged(ctx, own)
}

// A writtenFile is one version of a file that a manifest lists.
type writtenFile struct {
	listed  manifest.File
	version store.Version
}

// checkUnchanged compares those of the listed files that DST has with their checksums. It reads no
// version of a file twice.
func (r *runner) checkUnchanged(ctx context.Context, listed []manifest.File) error {
	var unknown []manifest.File
	for _, file := range listed {
		version, err := store.VersionOf(store.Join(r.dst, file.Path))
		if key := (writtenFile{file, version}); !errors.Is(err, fs.ErrNotExist) && !r.compared[key] {
			unknown, r.compared[key] = append(unknown, file), true // A file that differs ends the run.
		}
	}
	if len(unknown) == 0 {
		return nil
	}
	checked, err := compareFiles(ctx, r.dst, unknown, r.Workers, r.Checking)
	if err != nil || len(checked.Problems) == 0 {
		return err
	}
	return errkind.Errorf(ErrExists, "%s has changed since moeckpt wrote it (%s), so it is never replaced; move it, or choose another destination",
		store.Join(r.dst, checked.Problems[0].Path), checked.Problems[0].Problem)
}

func (r *runner) errExists() error {
	return errkind.Errorf(ErrExists, "%s exists; replace it with --overwrite, or choose another destination", r.dst)
}
