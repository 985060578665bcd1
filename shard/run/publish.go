package run

import (
	"context"
	"fmt"
	"maps"

	"github.com/moeckpt/moeckpt/internal/manifest"
	"github.com/moeckpt/moeckpt/internal/store"
	"github.com/moeckpt/moeckpt/internal/workers"
	"github.com/moeckpt/moeckpt/shard"
)

// publish has the output verified and shown, unless another part is doing or has done that.
func (r *runner) publish(ctx context.Context, journals []*journal) (published bool, err error) {
	unlock, err := r.tryLock(publishLock)
	if unlock == nil {
		return false, err
	}
	defer unlock()
	state := r.sink.State()
	if state == store.Idle {
		return false, nil
	}
	if !r.verifies && r.Part.Count > 1 {
		if leaves, err := r.leavesToVerifiers(); leaves || err != nil {
			return false, err
		}
	}
	if state == store.Writing {
		err = store.InOrder(func() error { return r.addManifest(ctx, journals) }, func() error { return r.audit.checkFiles(ctx, r.Workers, r.Warn) })
		if err != nil {
			return false, err
		}
	}
	return true, r.publishAfter(ctx, state, func(dir string) error {
		return store.InOrder(func() error { return r.Verify(dir) }, func() error { return r.checkInputs(ctx) }, func() error { return r.checkSample(ctx) })
	})
}

// publishAfter has the sink publish from the state that it is in, once verify has passed.
func (r *runner) publishAfter(ctx context.Context, state store.State, verify func(dir string) error) error {
	return r.sink.Publish(store.Publication{
		Marker:   r.Manifest.Marker,
		Verify:   verify,
		CheckOld: func(aside string) (string, error) { return r.checkAgain(ctx, aside, state == store.Publishing) },
	})
}

// addManifest adds moeckpt.json to the files of all parts. The caller holds the publish lock.
func (r *runner) addManifest(ctx context.Context, journals []*journal) error {
	now, err := r.loadJournals(r.identity.Parts)
	if err != nil {
		return err
	}
	for part, j := range now {
		// The part may have begun again before the lock was taken.
		if !j.finished() || journals == nil || !maps.Equal(j.Checksums, journals[part].Checksums) {
			return r.errBusy()
		}
	}
	data, err := r.manifestOf(ctx, now)
	if err != nil {
		return err
	}
	return r.writeManifest(data)
}

// manifestOf returns the moeckpt.json of finished parts, provided that their files are there.
func (r *runner) manifestOf(ctx context.Context, journals []*journal) ([]byte, error) {
	checksums := map[int]uint32{}
	for _, j := range journals {
		maps.Copy(checksums, j.Checksums)
	}
	// A journal says what its part wrote, not that a purge of scratch space has spared it since.
	owner := owners(r.plan.Files, len(journals))
	err := workers.Each(ctx, r.Workers, len(owner), func(i int) error {
		if file := r.plan.Files[i]; !r.sink.Has(file.Path, file.Image.Size) {
			return fmt.Errorf("%s has gone or changed since part %d wrote it; run that part again", file.Path, owner[i])
		}
		return nil
	})
	if err != nil {
		return nil, err
	}
	return encodeManifest(r.Manifest, r.plan, checksums)
}

func (r *runner) writeManifest(data []byte) error {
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
