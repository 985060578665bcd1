package run

import (
	"bytes"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io/fs"
	"sync"

	"github.com/moeckpt/moeckpt/internal/manifest"
	"github.com/moeckpt/moeckpt/internal/store"
	"github.com/moeckpt/moeckpt/internal/workers"
)

const sealName = "seal.json"

// A seal says that one part has done, for all that verify, what comes between writing and verifying: it has
// found the journals to be of one source, and written moeckpt.json.
type seal struct {
	Version int `json:"format_version"`
	// Digest covers moeckpt.json, and the versions of the source's files from which each part was written.
	Digest string `json:"digest"`
}

func (s seal) version() int { return s.Version }

func (r *runner) sealed() bool { return store.Exists(store.Join(r.sink.Staging(), sealName)) }

// loadSeal returns the digest, or nothing if there is no seal that this release can use.
func (r *runner) loadSeal() (string, error) {
	s, err := load[seal](r.sink, sealName, shareVersion)
	if s != nil {
		return s.Digest, nil
	} else if errors.Is(err, ErrUnfinished) {
		err = nil
	}
	return "", err
}

// publishSealed publishes the output if check passes, unless another part has. check may let go of the publish
// lock, if it then fails.
func (v *verifier) publishSealed(ctx context.Context, check func(dir, stamp string, unlock func()) error) error {
	unlock, err := v.awaitLock(ctx, publishLock)
	if err != nil {
		return err
	}
	unlock = sync.OnceFunc(unlock)
	defer unlock()
	state := v.sink.State()
	switch state {
	case store.Idle:
		return nil
	case store.Writing:
		if v.result.Waiting, err = v.seal(ctx); err != nil || len(v.result.Waiting) > 0 {
			v.releaseOwn() // before the part that is awaited can get the publish lock
			return err
		}
	}
	err = v.publishAfter(ctx, state, func(dir string) error {
		stamp, err := v.stampOf(ctx, dir)
		if err != nil {
			return err
		}
		return check(dir, stamp, unlock)
	})
	v.result.Published = err == nil
	return err
}

// seal lists the parts that have yet to write, or else seals the output. The caller holds the publish lock.
func (r *runner) seal(ctx context.Context) (waiting []int, err error) {
	journals, err := r.loadJournals(r.identity.Parts)
	if waiting = unfinished(journals); err != nil || len(waiting) > 0 {
		return waiting, err
	}
	data, err := r.manifestOf(ctx, journals)
	if err != nil {
		return nil, err
	}
	hash := sha256.New()
	hash.Write(data)
	for _, j := range journals {
		fmt.Fprintln(hash, j.Inputs)
	}
	digest := fmt.Sprintf("%x", hash.Sum(nil))
	earlier, err := r.loadSeal()
	if err != nil {
		return nil, err
	}
	// Other parts may be reading a moeckpt.json that was sealed, so it is written again only if it must be.
	staged, _ := store.ReadFile(store.Join(r.sink.Staging(), store.DataDir, manifest.Name), int64(len(data))+1)
	intact := earlier != "" && bytes.Equal(staged, data)
	if intact && earlier == digest {
		return nil, nil
	}
	if _, waiting, err = r.gather(ctx); err != nil || len(waiting) > 0 {
		return waiting, err
	}
	if !intact {
		if err := r.writeManifest(data); err != nil {
			return nil, err
		}
	}
	return nil, r.saveRecord(sealName, seal{shareVersion, digest})
}

// stampOf identifies the output in dir by its seal and by its files' versions, as every node sees them.
func (r *runner) stampOf(ctx context.Context, dir string) (string, error) {
	digest, err := r.loadSeal()
	if err != nil {
		return "", err
	}
	versions, err := workers.Collect(ctx, r.Workers, len(r.plan.Files), func(i int) (store.Version, error) {
		version, err := store.VersionOf(store.Join(dir, r.plan.Files[i].Path))
		if errors.Is(err, fs.ErrNotExist) {
			return store.Version{}, nil // That is a state too, which verifying will report.
		}
		if !store.IsRemote(dir) {
			version.Tag = "" // Nodes may number the inodes differently.
		}
		return version, err
	})
	return fmt.Sprintf("%x", sha256.Sum256(fmt.Append(nil, digest, versions))), err
}
