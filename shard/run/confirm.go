package run

import (
	"context"
	"fmt"
	"path/filepath"
	"slices"

	"github.com/moeckpt/moeckpt/internal/manifest"
	"github.com/moeckpt/moeckpt/shard"
)

// confirm serves a run that is repeated after it has published. It works out what it would write,
// without writing, and succeeds if dst records just that.
func (r *runner) confirm(ctx context.Context, old *manifest.Manifest) (*Result, error) {
	s, o := r.staging, r.options
	if !slices.EqualFunc(old.Files, r.plan.Files, func(a manifest.File, b shard.File) bool { return a.Path == b.Path && a.Size == b.Image.Size }) {
		return nil, errExists(s.dst)
	}
	for _, file := range old.Files {
		// Training that saves into DST rewrites the marker.
		if path := filepath.Join(s.dst, file.Path); !hasSize(path, file.Size) && (file.Path != old.Marker || !exists(path)) {
			return nil, fmt.Errorf("%s has gone or changed since it was written; write %s again with --overwrite", path, s.dst)
		}
	}
	w := newWriter(r.plan, o, noDisk{}, s.dst, o.Part, r.want.BandBytes)
	w.save = func(*journal) error { return nil }
	if err := inOrder(func() error { return w.begin(ctx) }, func() error { return w.finish(ctx) }); err != nil {
		return nil, err
	}
	for file, crc := range w.journal.Checksums {
		if uint32(old.Files[file].CRC32) != crc {
			return nil, errExists(s.dst)
		}
	}
	if o.Verify != nil && o.Part.Index == 0 {
		if err := o.Verify(s.dst); err != nil {
			return nil, err
		}
	}
	return &Result{Part: o.Part, Published: true}, s.removeLeftovers()
}

// removeLeftovers removes the empty staging of a run that was killed just after it published.
func (s staging) removeLeftovers() error {
	for _, s.dir = range []string{s.dir, s.dst + besideSuffix} {
		if exists(s.dir) && s.checkOurs() == nil && len(entryNames(s.path(dataName))) == 0 && !s.busy() {
			if err := s.remove(); err != nil {
				return err
			}
		}
	}
	return nil
}
