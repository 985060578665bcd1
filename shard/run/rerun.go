package run

import (
	"cmp"
	"context"
	"slices"

	"github.com/moeckpt/moeckpt/internal/errkind"
	"github.com/moeckpt/moeckpt/internal/manifest"
	"github.com/moeckpt/moeckpt/internal/store"
	"github.com/moeckpt/moeckpt/shard"
)

// alreadyWritten serves a command that is repeated after it has published. It works out what the
// command would write, and reports whether DST holds just that. Without Overwrite, anything else is an error.
func (r *runner) alreadyWritten(ctx context.Context, old *manifest.Manifest) (done bool, err error) {
	switch {
	case old == nil:
	case !r.Overwrite:
		done, err = true, r.confirmShare(ctx, old)
	case r.shared && r.sink.State() == store.Idle:
		done, err = r.needsNoReplacing(ctx, old)
	}
	if done && err == nil && r.Part.Index == 0 {
		err = r.Verify(r.dst)
	}
	if done && err == nil {
		err = r.checkInputs(ctx)
	}
	return done, err
}

func (r *runner) confirmShare(ctx context.Context, old *manifest.Manifest) error {
	part := r.Part
	if !r.listsPlan(old) {
		return r.errExists()
	}
	var own []manifest.File
	owner := owners(r.plan.Files, part.Count)
	for i, file := range old.Files {
		if path := store.Join(r.dst, file.Path); !store.Exists(path) {
			return errkind.Errorf(ErrExists, "%s has gone since it was written; write %s again with --overwrite", path, r.dst)
		}
		// Training that saves into DST rewrites the tracker.
		if tracker := file.Path == old.Marker && len(r.plan.Files[i].Tensors) == 0; !tracker && owner[i] == part.Index {
			own = append(own, file)
		}
	}
	if same, err := r.wouldWrite(ctx, old, func(file int) bool { return owner[file] == part.Index }); err != nil || !same {
		return cmp.Or(err, r.errExists())
	}
	return r.checkUnchanged(ctx, own)
}

// needsNoReplacing looks at the whole output, since all parts must reach the same answer: one that
// stood back would be waited for in vain. One file is tried first, which tells most other sources cheaply.
func (r *runner) needsNoReplacing(ctx context.Context, old *manifest.Manifest) (bool, error) {
	if !r.listsPlan(old) || slices.ContainsFunc(old.Files, func(f manifest.File) bool { return !store.Exists(store.Join(r.dst, f.Path)) }) {
		return false, nil
	}
	largest := slices.MaxFunc(old.Files, func(a, b manifest.File) int { return cmp.Compare(a.Size, b.Size) })
	for _, first := range []bool{true, false} {
		if same, err := r.wouldWrite(ctx, old, func(file int) bool { return (old.Files[file] == largest) == first }); err != nil || !same {
			return false, err
		}
	}
	planned := r.Manifest
	planned.Files = old.Files
	want, errWant := planned.Encode()
	got, errGot := old.Encode()
	if err := cmp.Or(errWant, errGot); err != nil || !slices.Equal(want, got) {
		return false, err
	}
	return true, r.checkUnchanged(ctx, old.Files)
}

func (r *runner) listsPlan(m *manifest.Manifest) bool {
	same := func(a manifest.File, b shard.File) bool { return a.Path == b.Path && a.Size == b.Image.Size }
	return len(m.Files) > 0 && slices.EqualFunc(m.Files, r.plan.Files, same)
}

// wouldWrite reports whether the wanted files would get the checksums that a manifest records.
func (r *runner) wouldWrite(ctx context.Context, m *manifest.Manifest, wanted func(file int) bool) (bool, error) {
	checksums, err := r.newWriter(wanted).checksums(ctx)
	for file, crc := range checksums {
		if uint32(m.Files[file].CRC32) != crc {
			return false, err
		}
	}
	return err == nil, err
}
