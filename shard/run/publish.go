package run

import (
	"context"
	"errors"
	"fmt"
	"maps"

	"github.com/moeckpt/moeckpt/internal/manifest"
	"github.com/moeckpt/moeckpt/internal/store"
	"github.com/moeckpt/moeckpt/internal/workers"
	"github.com/moeckpt/moeckpt/shard"
)

// publish has the output verified and shown, unless another part is doing or has done that.
func (r *runner) publish(ctx context.Context, journals []*journal) (published bool, err error) {
	unlock, err := r.sink.Lock(publishLock)
	if errors.Is(err, store.ErrLocked) {
		return false, nil
	} else if err != nil {
		return false, err
	}
	defer unlock()
	state := r.sink.State()
	switch state {
	case store.Idle:
		return false, nil
	case store.Writing:
		err = store.InOrder(func() error { return r.writeManifest(ctx, journals) }, func() error { return r.audit.checkFiles(ctx, r.Workers, r.Warn) })
		if err != nil {
			return false, err
		}
	}
	return true, r.sink.Publish(store.Publication{
		Marker: r.Manifest.Marker,
		Verify: func(dir string) error {
			return store.InOrder(func() error { return r.Verify(dir) }, func() error { return r.checkInputs(ctx) }, func() error { return r.checkSample(ctx) })
		},
		CheckOld: func(aside string) (string, error) { return r.checkAgain(ctx, aside, state == store.Publishing) },
	})
}

// writeManifest adds moeckpt.json to the files of all parts. The caller holds the publish lock.
func (r *runner) writeManifest(ctx context.Context, journals []*journal) error {
	now, err := r.loadJournals(r.identity.Parts)
	if err != nil {
		return err
	}
	checksums := map[int]uint32{}
	for part, j := range now {
		// The part may have begun again before the lock was taken.
		if !j.finished() || journals == nil || !maps.Equal(j.Checksums, journals[part].Checksums) {
			return r.errBusy()
		}
		maps.Copy(checksums, j.Checksums)
	}
	// A journal says what its part wrote, not that a purge of scratch space has spared it since.
	owner := owners(r.plan.Files, len(now))
	err = workers.Each(ctx, r.Workers, len(owner), func(i int) error {
		if file := r.plan.Files[i]; !r.sink.Has(file.Path, file.Image.Size) {
			return fmt.Errorf("%s has gone or changed since part %d wrote it; run that part again", file.Path, owner[i])
		}
		return nil
	})
	if err != nil {
		return err
	}
	data, err := encodeManifest(r.Manifest, r.plan, checksums)
	if err != nil {
		return err
	}
	return store.InOrder(
		func() error { return r.sink.Create(manifest.Name, int64(len(data))) },
		func() error { return r.sink.WriteAt(manifest.Name, data, 0) },
		func() error { return r.sink.Finish(manifest.Name) },
	)
}

// ManifestSize returns the size of the moeckpt.json that Run adds to the plan's files.
func ManifestSize(m manifest.Manifest, plan *shard.Plan) (int64, error) {
	data, err := encodeManifest(m, plan, nil)
	return int64(len(data)), err
}

func encodeManifest(m manifest.Manifest, plan *shard.Plan, checksums map[int]uint32) ([]byte, error) {
	for i, file := range plan.Files {
		m.Files = append(m.Files, manifest.File{Path: file.Path, Size: file.Image.Size, CRC32: manifest.Checksum(checksums[i])})
	}
	return m.Encode()
}
