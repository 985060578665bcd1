package s3

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"net/url"
	"strings"

	sdk "github.com/aws/aws-sdk-go-v2/service/s3"

	"github.com/moeckpt/moeckpt/internal/errkind"
	"github.com/moeckpt/moeckpt/internal/store"
	"github.com/moeckpt/moeckpt/internal/store/web"
	"github.com/moeckpt/moeckpt/internal/workers"
)

// copyToFinal copies a file from the staging to its final key, unless it is there already.
func (s *sink) copyToFinal(name string, size int64, token string) error {
	if size > s.PartSize(0) {
		return s.copyLarge(name, size, token)
	}
	data, err := s.ReadFile(s.staged(name), size)
	if err == nil {
		_, err = s.put(s.final(name), data, sdk.PutObjectInput{IfNoneMatch: new("*"), Metadata: map[string]string{tokenKey: token}})
	}
	if errors.Is(err, errCondition) {
		return s.confirm(s.final(name), token)
	}
	return err
}

// copyLarge has the server copy a file, in parts, since one request copies at most 5 GB.
func (s *sink) copyLarge(name string, size int64, token string) error {
	if ours, err := s.hasToken(s.final(name), token); ours || unlessMissing(err) != nil {
		return err
	}
	u := &upload{header: currentHeader, Name: name, Size: size, PartBytes: max(s.PartSize(size), 8*s.PartSize(0)), Token: token}
	if err := s.begin(copiesDir+name, u); err != nil {
		return err
	}
	bucket, key := split(s.staged(name))
	source := strings.ReplaceAll((&url.URL{Path: bucket + "/" + key}).EscapedPath(), "+", "%2B")
	err := workers.Each(context.Background(), store.InFlight, u.partCount(), func(i int) error {
		start := int64(i) * u.PartBytes
		return s.do(s.final(name), func(r request) error {
			_, err := r.UploadPartCopy(r.ctx, &sdk.UploadPartCopyInput{
				Bucket: r.bucket, Key: r.key, UploadId: &u.ID, PartNumber: new(int32(i + 1)),
				CopySource: &source, CopySourceRange: new(fmt.Sprintf("bytes=%d-%d", start, min(start+u.PartBytes, size)-1)),
			})
			return err
		})
	})
	if err != nil {
		return err
	}
	return s.complete(u)
}

// hasToken reports whether an object carries a token.
func (s *sink) hasToken(path, token string) (bool, error) {
	_, found, err := s.head(path)
	return err == nil && found == token && token != "", err
}

// confirm settles a write that was refused: an earlier attempt or process of this run may have done it.
func (s *sink) confirm(path, token string) error {
	switch ours, err := s.hasToken(path, token); {
	case errors.Is(err, fs.ErrNotExist):
		return web.Failure(path, "its upload has gone, as by a lifecycle rule of the bucket; start again with --overwrite in place of --resume")
	case err != nil || ours:
		return err
	}
	return errkind.Errorf(store.ErrExists, "%s was written by somebody else during the run, so it is never replaced; move it", path)
}
