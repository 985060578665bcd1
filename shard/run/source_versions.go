package run

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io/fs"

	"github.com/moeckpt/moeckpt/internal/errkind"
	"github.com/moeckpt/moeckpt/internal/manifest"
	"github.com/moeckpt/moeckpt/internal/store"
	"github.com/moeckpt/moeckpt/tensor"
)

// Input is a file that was read to make a plan, or that the plan reads.
type Input struct {
	File tensor.File
	// Recorded is the file's entry in a moeckpt.json, if it has one. A mismatch is warned of.
	Recorded *manifest.File
	// Replaceable says that only the plan needed the file, so it may be part of the output that is overwritten.
	Replaceable bool
}

// errTouched is a change that may have spared the contents, so that the run can be resumed.
var errTouched = errkind.Errorf(ErrSourceChanged, "the source was touched")

// inputsDigest is the same for two processes only if they read the same versions of the same files.
func inputsDigest(inputs []Input) string {
	hash := sha256.New()
	for _, input := range inputs {
		if file, ok := input.File.(*store.File); ok {
			fmt.Fprintln(hash, file.Version())
		}
	}
	return fmt.Sprintf("%x", hash.Sum(nil))
}

// checkInputs fails if an input is no longer the version that was opened.
func (r *runner) checkInputs(ctx context.Context) error {
	return forEach(ctx, r.Workers, r.Inputs, func(input Input) error {
		file, ok := input.File.(*store.File)
		if !ok {
			return nil
		}
		now, err := store.VersionOf(file.Name())
		switch was := file.Version(); {
		case errors.Is(err, fs.ErrNotExist):
			return errkind.Errorf(errTouched, "the source changed during the run: %s has gone", file.Name())
		case err != nil || now == was:
			return err
		case now.Size == was.Size && now.Modified == was.Modified && !store.IsRemote(file.Name()):
			return errkind.Errorf(errTouched, "the source changed during the run: %s was rewritten, or only its permissions or links changed", file.Name())
		}
		return errRewritten(file.Name())
	})
}

func errRewritten(what string) error {
	return errkind.Errorf(ErrSourceChanged, "the source changed during the run: %s was rewritten; when nothing writes to it, start again with --overwrite", what)
}

// sample digests about 4 MiB, spread evenly over the files that the plan reads. That tells another
// model at once, and on file systems that keep no ctime too. Of a remote file it takes the tag instead.
func (r *runner) sample(ctx context.Context) (string, error) {
	const windows, window = 64, 64 << 10
	var total, next int64
	for _, file := range r.audit.planned {
		total += file.Size()
	}
	var spans []fileSpan
	var tags []byte
	for _, file := range r.audit.planned {
		if store.IsRemote(file.Name()) {
			tags = fmt.Appendln(tags, file.Version().Tag)
			continue
		}
		for ; next < file.Size(); next += max(total/windows, window) {
			spans = append(spans, fileSpan{len(spans), file, extent{next, min(next+window, file.Size())}})
		}
		next = (next - file.Size()) / window * window
	}
	crcs := make([]uint32, len(spans))
	err := forEach(ctx, r.Workers, spans, func(s fileSpan) (err error) {
		crcs[s.index], err = checksumOf(ctx, s.file, s.extent)
		return err
	})
	return fmt.Sprintf("%x", sha256.Sum256(fmt.Append(tags, crcs))), err
}

func (r *runner) checkSample(ctx context.Context) error {
	sample, err := r.sample(ctx)
	if err == nil && sample != r.identity.Sample {
		err = errRewritten("one of its files")
	}
	return err
}
